"""A stream to one shard, which is opened again whenever it breaks."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar

import grpc

from ..core.errors import HeadraceError
from .shards import CALL_ERRORS, Shard

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class Link(Generic[_Request, _Response]):
    """A reconnecting stream. Subclasses supply the requests and handle the responses."""

    def __init__(self, shard: Shard, on_change: Callable[[], None]) -> None:
        self.shard = shard
        self.id = uuid.uuid4().hex
        self.is_open = False
        """This is true once the server has answered on the current stream."""
        self.has_failed = False
        """This is true from when a stream breaks until the server answers on a later one."""
        self.waiting_for = shard.no_answer
        self.refusal: HeadraceError | None = None
        self._on_change = on_change
        self._closing = self._was_open = False
        self._wake_sender = asyncio.Event()
        self.task = asyncio.create_task(self._keep_open())

    def _call(self) -> Any:
        raise NotImplementedError

    def _first_request(self) -> _Request:
        """Returns the message that opens a stream, and resets the per-stream counters."""
        raise NotImplementedError

    def _next_request(self) -> _Request | None:
        raise NotImplementedError

    def _last_request(self) -> _Request:
        raise NotImplementedError

    def _handle_response(self, response: _Response) -> None:
        raise NotImplementedError

    def restart(self) -> None:
        """Cancels the current stream and opens a new one, with a fresh first request."""
        self.task.cancel()
        self.is_open = False
        self.task = asyncio.create_task(self._keep_open())

    def close(self) -> None:
        self._closing = True
        self._wake_sender.set()
        if self.has_failed:
            self.task.cancel()

    async def _keep_open(self) -> None:
        pause = 0.02
        while True:
            try:
                await self._run_stream()
            except asyncio.CancelledError:
                return  # a stored traceback would keep the call, and so the connection, alive
            except CALL_ERRORS as error:
                try:
                    self.waiting_for = self.shard.describe_failure(error)
                except HeadraceError as refusal:
                    # A client that was working retries if it reconnects to a full server.
                    if self._was_open and _is_at_stream_limit(error):
                        self.waiting_for = str(refusal)
                    else:
                        self.refusal = refusal
            pause = 0.02 if self.is_open else min(2 * pause, 0.5)
            self.is_open = False
            self.has_failed = True
            self._on_change()
            if self._closing or self.refusal:
                return
            await asyncio.sleep(pause)

    async def _run_stream(self) -> None:
        call = self._call()
        sender = asyncio.create_task(self._send_requests(call, self._first_request()))
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                self.is_open = True
                self._was_open = True
                self.has_failed = False
                self._handle_response(response)
                self._on_change()
        finally:
            sender.cancel()
            call.cancel()

    async def _send_requests(self, call: Any, opening: _Request) -> None:
        # A failed write also fails the read, which is where the cause is reported.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError, asyncio.CancelledError):
            await call.write(opening)
            while not self._closing:
                self._wake_sender.clear()
                if request := self._next_request():
                    await call.write(request)
                else:
                    await self._wake_sender.wait()
            await call.write(self._last_request())


def _is_at_stream_limit(error: Exception) -> bool:
    code = error.code() if isinstance(error, grpc.aio.AioRpcError) else None
    return code is grpc.StatusCode.RESOURCE_EXHAUSTED


async def close_links(links: Collection[Link[Any, Any]], seconds: float) -> None:
    """Sends each link's last request, and cancels those that do not end in `seconds`."""
    for link in links:
        link.close()
    try:
        if links:
            await asyncio.wait([link.task for link in links], timeout=seconds)
    finally:
        for link in links:
            link.task.cancel()
