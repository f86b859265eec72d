"""A server's access control: where it may listen, its TLS files, and what each token allows."""

import enum
import hmac
import ipaddress
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import grpc

from ..core.errors import ConfigError
from ..core.protocol import check_token, join_address, split_address

_PUBLIC_TOKENS = ("public-learner-token", "public-actor-token")
"""These were published as the defaults of a compose file, so they are no secret."""


class Role(enum.IntEnum):
    UNAUTHENTICATED = 0
    ACTOR = 1
    """An actor may write, fetch weights, draw tickets, send heartbeats and see stats."""
    LEARNER = 2
    """A learner may also read trajectories, update priorities and publish weights."""


@dataclass(frozen=True)
class Access:
    token: str | None = None
    actor_token: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    allow_unauthenticated: bool = False

    tls_flag: ClassVar[str] = "--tls"
    """Errors name the TLS flags by this prefix."""
    listen_setting: ClassVar[str] = "--listen"
    risk: ClassVar[str] = (
        "read data and replace the weights. Set a token (HEADRACE_TOKEN), or pass "
        "--allow-unauthenticated"
    )
    """This says what strangers could do at an open port, and how to keep them out."""

    def __post_init__(self) -> None:
        for token in (self.token, self.actor_token):
            check_token(token)
        if self.actor_token and self.token in (None, self.actor_token):
            raise ConfigError("--actor-token needs a different --token beside it, for learners.")
        has_pair = self.tls_cert and self.tls_key
        if (self.tls_cert or self.tls_key or self.tls_client_ca) and not has_pair:
            raise ConfigError(f"TLS needs both {self.tls_flag}-cert and {self.tls_flag}-key.")

    def bind(self, server: grpc.aio.Server, listen: str) -> str:
        """Makes `server` listen, and returns its address with the port that was chosen."""
        host, port = split_address(listen)
        self.check_host(host)
        credentials = self._credentials()
        try:
            if credentials:
                port = server.add_secure_port(join_address(host, port), credentials)
            else:
                port = server.add_insecure_port(join_address(host, port))
        except RuntimeError:
            raise self.cannot_listen(listen) from None
        return join_address(host, port)

    def check(self, host: str) -> None:
        """Raises for all that `bind` would, except a port that is taken."""
        self.check_host(host)
        self._credentials()

    def cannot_listen(self, listen: str) -> ConfigError:
        return ConfigError(
            f"Cannot listen on {listen}: the port is taken, or the address is not this "
            f"machine's. Change {self.listen_setting}."
        )

    def check_host(self, host: str) -> None:
        try:
            addresses = [str(info[4][0]) for info in socket.getaddrinfo(host, None)]
        except (OSError, UnicodeError) as error:
            raise ConfigError(
                f"Cannot listen on {host!r}: {error}. Change {self.listen_setting}."
            ) from None
        local = all(ipaddress.ip_address(address).is_loopback for address in addresses)
        if not local and {self.token, self.actor_token}.intersection(_PUBLIC_TOKENS):
            raise ConfigError(
                f"That token is public, so on {host} it keeps nobody out. Set HEADRACE_TOKEN and "
                "HEADRACE_ACTOR_TOKEN to random ones, as from `openssl rand -hex 24`."
            )
        if not (local or self.token or self.allow_unauthenticated):
            raise ConfigError(f"On {host}, anyone who reaches this machine could {self.risk}.")

    def role(self, authorization: str) -> Role:
        if self.token is None:
            return Role.LEARNER
        for token, role in ((self.token, Role.LEARNER), (self.actor_token, Role.ACTOR)):
            if token and hmac.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
                return role
        return Role.UNAUTHENTICATED

    def _credentials(self) -> grpc.ServerCredentials | None:
        if not (self.tls_cert and self.tls_key):
            return None
        try:
            # gRPC would report a bad file only as a failure to bind.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.tls_cert, self.tls_key)
            if self.tls_client_ca:
                context.load_verify_locations(self.tls_client_ca)
        except OSError as error:
            flag = self.tls_flag
            raise ConfigError(
                f"Cannot use the files of {flag}-cert, {flag}-key and {flag}-client-ca: {error}"
            ) from None
        return grpc.ssl_server_credentials(
            [(self.tls_key.read_bytes(), self.tls_cert.read_bytes())],
            self.tls_client_ca.read_bytes() if self.tls_client_ca else None,
            require_client_auth=self.tls_client_ca is not None,
        )


@dataclass(frozen=True)
class SimulatorAccess(Access):
    """Guards the port at which simulators ask for actions. Its one token allows nothing else."""

    tls_flag = "--simulator-tls"
    listen_setting = "env.listen or --listen"
    risk = (
        "ask for actions, and feed a run false data. Set a token (HEADRACE_SIMULATOR_TOKEN), or "
        "listen on 127.0.0.1"
    )

    def to_variables(self) -> dict[str, str]:
        """Returns the environment variables that give a child process these flags."""
        names = ("token", "tls_cert", "tls_key", "tls_client_ca")
        given = ((name, getattr(self, name)) for name in names)
        return {f"HEADRACE_SIMULATOR_{name.upper()}": str(value) for name, value in given if value}
