"""Claims the port at which a run's actors listen for outside simulators."""

import contextlib
import socket
from collections.abc import Iterator

from ..core.protocol import join_address, split_address
from ..replay.access import SimulatorAccess


@contextlib.contextmanager
def claim_port(listen: str, access: SimulatorAccess, is_shared: bool) -> Iterator[str]:
    """Checks that actors may listen there, and yields the address with a port 0 filled in.

    Several actors share the one port, and the kernel deals the simulators out among them. Another
    run's actors could join in, so a socket that takes no connections marks the port as taken.
    """
    host, port = split_address(listen)
    access.check(host)
    family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    try:
        with socket.create_server(place, family=family) as probe:
            place = probe.getsockname()
    except OSError:
        raise access.cannot_listen(listen) from None
    with socket.socket(family) as marker:
        if is_shared:
            marker.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            with contextlib.suppress(OSError):  # an earlier server's connections may linger
                marker.bind(place)
        yield join_address(host, int(place[1]))
