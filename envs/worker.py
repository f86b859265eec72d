"""The program that steps some of an actor's environments in a subprocess."""

import contextlib
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

from ..core.errors import HeadraceError
from .failures import Failure, Watchdog
from .serial import SerialEnvs


def serve(connection: Connection) -> None:
    """Answers each request with its result or error, and the failures that it met on the way."""
    failures: list[Failure] = []

    def answer(result: Any) -> None:
        connection.send((result, failures))
        failures.clear()

    config, seeds, rendering, spaces = connection.recv()
    # The actor holds our standard input open for as long as it lives.
    watchdog = Watchdog(config.timeout_seconds, ends_group=True)
    try:
        envs = SerialEnvs(config, seeds, rendering, watchdog, failures.append, spaces)
        with contextlib.closing(envs):
            answer((envs.spaces, envs.reset()))
            for method, *arguments in iter(connection.recv, None):
                answer(getattr(envs, method)(*arguments))
    except HeadraceError as error:
        answer(error)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):  # the actor has gone
        serve(Connection(int(sys.argv[1])))
