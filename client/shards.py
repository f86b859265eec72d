"""The servers that a client talks to, found from a list of addresses and DNS names."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import grpc

from ..core.errors import ConfigError, HeadraceError, RefusedError
from ..core.protocol import CHANNEL_OPTIONS, check_token, join_address, split_address
from ..proto import replay_pb2 as pb
from ..proto.replay_pb2_grpc import ReplayStub
from .deadline import Deadline, ForkedError, Signal

_RESOLVE_SECONDS = 5.0
TRANSIENT_CODES = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
}
"""These status codes are transient, so the call may be tried again."""
CALL_ERRORS = (grpc.aio.AioRpcError, grpc.aio.UsageError)
"""A gRPC call may raise these. `UsageError` comes from starting one on a closed channel."""

RETRY_SECONDS = 0.1
STRAGGLER_SECONDS = 1.0
"""The time that other shards get once one has answered, so that a frozen shard costs little."""

_Answer = TypeVar("_Answer")
_Method = Callable[["Shard"], Callable[..., Awaitable[_Answer]]]


@dataclass(frozen=True)
class Tls:
    """The paths of PEM files. Without `ca`, the server needs a publicly signed certificate."""

    ca: str | Path | None = None
    cert: str | Path | None = None
    """The client's certificate, given with `key`, for a server that asks for one."""
    key: str | Path | None = None


def tls_credentials(tls: Tls) -> grpc.ChannelCredentials:
    if (tls.cert is None) != (tls.key is None):
        raise ConfigError("A client certificate needs both a cert and a key file.")
    try:
        ca, key, cert = (Path(p).read_bytes() if p else None for p in (tls.ca, tls.key, tls.cert))
    except OSError as error:
        raise ConfigError(f"Cannot read TLS file {error.filename}: {error.strerror}.") from None
    return grpc.ssl_channel_credentials(ca, key, cert)


def bearer(token: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),) if token else ()


async def _look_up(host: str, port: int) -> Sequence[tuple[Any, ...]]:
    return await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)


class Shard:
    def __init__(
        self, address: str, name: str, token: str | None, tls: grpc.ChannelCredentials | None
    ) -> None:
        self.address = address
        self.metadata = bearer(token)
        # The certificate must match the name that the user gave, not the address behind it.
        options = [*CHANNEL_OPTIONS, ("grpc.default_authority", name)]
        if tls:
            self.channel = grpc.aio.secure_channel(address, tls, options)
        else:
            self.channel = grpc.aio.insecure_channel(address, options)
        self._is_closed = False
        self.stub = ReplayStub(self.channel)
        # These stubs pass payloads as bytes, for `pack` and `unpack` of core.protocol.
        self.write: Any = self.channel.stream_stream(
            "/headrace.v1.Replay/Write", None, pb.WriteResponse.FromString
        )
        self.write_piece: Any = self.channel.unary_unary("/headrace.v1.Replay/WritePiece")
        self.read: Any = self.channel.stream_stream(
            "/headrace.v1.Replay/Read", pb.ReadRequest.SerializeToString, None
        )

    def describe_failure(self, error: Exception) -> str:
        """Returns a description of a transient failure. Raises for a permanent one."""
        if not isinstance(error, grpc.aio.AioRpcError):
            if not self._is_closed:
                raise error
            return f"the connection to {self.address} is closed"
        if error.code() not in TRANSIENT_CODES:
            raise RefusedError(f"{error.details()} (from {self.address})") from None
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return self.no_answer
        return f"cannot reach {self.address} ({(error.details() or '').rpartition('error: ')[2]})"

    @property
    def no_answer(self) -> str:
        return f"{self.address} has not answered"

    async def close(self) -> None:
        self._is_closed = True
        await self.channel.close()


class Shards:
    """The current shards. A background task resolves the names again, and tells listeners."""

    def __init__(self, addresses: str | Sequence[str], token: str | None, tls: Tls | None) -> None:
        names = addresses.split(",") if isinstance(addresses, str) else addresses
        if not names:
            raise ConfigError("A client needs at least one address.")
        check_token(token)
        self._names = {join_address(*split_address(name)): list[str]() for name in names}
        self.token = token
        self.credentials = tls_credentials(tls) if tls else None
        self._resolver: asyncio.Task[None] | None = None
        self._listeners: list[Callable[[], None]] = []
        self._owner = 0
        self._finishing: set[asyncio.Task[None]] = set()
        self.closing_readers: set[asyncio.Task[None]] = set()
        """The readers that are closing in the background, with acknowledgements to send."""
        self.is_closed = False
        self.known: list[Shard] = []
        """The shards that the names resolve to, sorted by address."""
        self.unresolved = ["the addresses are still being looked up"]

    @property
    def is_forked(self) -> bool:
        return self._owner not in (0, os.getpid())

    def finish_later(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Schedules `work` on the shards' event loop, if any. A finaliser may call this."""

        def start() -> None:
            self._finishing.add(task := asyncio.create_task(work()))
            task.add_done_callback(self._finishing.discard)

        if self._resolver and not self.is_closed and not self.is_forked:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self._resolver.get_loop().call_soon_threadsafe(start)

    def check_open(self) -> None:
        if self.is_forked:
            raise ForkedError
        if self.is_closed:
            raise HeadraceError("The client is closed.")

    def listen(self, on_change: Callable[[], None]) -> None:
        """Calls `on_change` now, and whenever `known` changes."""
        self.check_open()
        self._owner = os.getpid()
        self._resolver = self._resolver or asyncio.create_task(self._keep_resolving())
        self._listeners.append(on_change)
        on_change()

    def forget(self, on_change: Callable[[], None]) -> None:
        with contextlib.suppress(ValueError):
            self._listeners.remove(on_change)

    async def _keep_resolving(self) -> None:
        while True:
            errors = await asyncio.gather(*map(self._resolve, self._names))
            self.unresolved = list(filter(None, errors))
            wanted = {address: name for name, found in self._names.items() for address in found}
            before = {shard.address: shard for shard in self.known}
            if wanted.keys() != before.keys():
                await self._replace(
                    [
                        before.get(address) or Shard(address, name, self.token, self.credentials)
                        for address, name in sorted(wanted.items())
                    ]
                )
            await asyncio.sleep(0.5 if self.unresolved else _RESOLVE_SECONDS)

    async def _replace(self, known: list[Shard]) -> None:
        gone = set(self.known) - set(known)
        self.known = known
        for on_change in list(self._listeners):
            on_change()
        for shard in gone:
            await shard.close()

    async def _resolve(self, name: str) -> str:
        host, port = split_address(name)
        try:
            found = await _look_up(host, port)
        except (OSError, UnicodeError) as error:
            return f"cannot resolve {host} ({error})"  # its last addresses stay in use
        # Use one address family, or a server with IPv4 and IPv6 would count as two shards.
        found = [info for info in found if info[0] == socket.AF_INET] or found
        self._names[name] = [join_address(str(info[4][0]), port) for info in found]
        return ""

    async def close(self) -> None:
        self.is_closed = True
        if self._resolver:
            self._resolver.cancel()
        await self._replace([])

    async def resolved(self, deadline: Deadline, awaited: str) -> list[Shard]:
        """Returns the shards, once at least one address has resolved."""
        self.check_open()
        if self.closing_readers:  # so that a call sees what an earlier `sample` did
            seconds = min(STRAGGLER_SECONDS, deadline.left())
            await asyncio.wait(self.closing_readers, timeout=seconds)
            self.check_open()
        if not self.known:
            changed = Signal()
            self.listen(changed.notify)
            try:
                seconds = deadline.for_rpc() or deadline.left()
                if not await changed.until(lambda: self.known or self.is_closed, seconds):
                    raise deadline.error(awaited, self.unresolved)
                self.check_open()
            finally:
                self.forget(changed.notify)
        return self.known

    async def call_all(
        self, method: _Method[_Answer], request: object, deadline: Deadline, awaited: str
    ) -> dict[Shard, _Answer]:
        """Sends one request to every shard, as `ask_all` does. Returns the answers by shard."""

        async def call(shard: Shard) -> tuple[Shard, _Answer]:
            timeout = deadline.for_rpc()
            return shard, await method(shard)(request, metadata=shard.metadata, timeout=timeout)

        return dict(await self.ask_all(call, deadline, awaited))

    async def ask_all(
        self,
        ask: Callable[[Shard], Awaitable[_Answer]],
        deadline: Deadline,
        awaited: str,
        is_enough: Callable[[list[_Answer]], bool] = lambda _: False,
    ) -> list[_Answer]:
        """Returns the answers of the reachable shards, retrying until there is at least one."""
        answers: list[_Answer] = []
        failures: dict[Shard, str] = {}

        async def ask_one(shard: Shard) -> None:
            try:
                answers.append(await ask(shard))
            except CALL_ERRORS as error:
                failures[shard] = shard.describe_failure(error)

        while True:
            known = await self.resolved(deadline, awaited)
            tasks = pending = {asyncio.create_task(ask_one(shard)) for shard in known}
            try:
                while pending and not answers:
                    _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                stragglers = Deadline(STRAGGLER_SECONDS)
                while pending and not is_enough(answers) and (left := stragglers.left()):
                    _, pending = await asyncio.wait(
                        pending, timeout=left, return_when=asyncio.FIRST_COMPLETED
                    )
            finally:
                errors = [t.exception() for t in tasks if not t.cancel() and not t.cancelled()]
            for error in filter(None, errors):
                raise error
            if answers:
                return answers
            if not deadline.left():
                raise deadline.error(awaited, failures.values())
            await asyncio.sleep(min(RETRY_SECONDS, deadline.left()))
