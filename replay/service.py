"""The server's gRPC methods. They only pass messages to and from the exchanges and stores."""

import asyncio
import contextlib
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import grpc

from ..core.errors import HeadraceError, RefusedError
from ..core.protocol import check_priority, unpack
from ..proto import replay_pb2 as pb
from .access import Access, Role
from .config import ReplayConfig
from .exchange import AbortedError, Exchange
from .snapshots import Snapshots
from .state import State
from .streams import ReaderStream, WriterStream, write_limits

Context = grpc.aio.ServicerContext[Any, Any]


class _WriteRequest:
    """A parsed WriteRequest whose `data` is a view of the received bytes, not a copy."""

    def __init__(self, raw: bytes) -> None:
        request, self.data = unpack(pb.WriteRequest, raw)
        self.open = request.open
        self.offers = request.offers
        self.close = request.close


_Request = TypeVar("_Request", _WriteRequest, pb.ReadRequest)

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["Replay"]
_LONGEST_WAIT_SECONDS = 60.0
_SNAPSHOT_WAIT_SECONDS = 0.5


class Service:
    def __init__(self, state: State, config: ReplayConfig, access: Access) -> None:
        self._state = state
        self._config = config
        self._access = access
        self.snapshots: Snapshots | None = None
        self._open_calls = 0
        self._writers: dict[int, tuple[Exchange, WriterStream]] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        """Registers the methods by hand, since the generated code would copy each payload."""
        shapes: dict[tuple[bool, bool], Any] = {
            (False, False): grpc.unary_unary_rpc_method_handler,
            (False, True): grpc.unary_stream_rpc_method_handler,
            (True, False): grpc.stream_unary_rpc_method_handler,
            (True, True): grpc.stream_stream_rpc_method_handler,
        }
        # These parsers do not copy payloads. Read's responses are already serialised.
        parsers: dict[str, Any] = {"Write": _WriteRequest, "WritePiece": partial(unpack, pb.Piece)}
        handlers = {}
        for method in DESCRIPTOR.methods:
            parse = parsers.get(method.name) or getattr(pb, method.input_type.name).FromString
            serialize = getattr(pb, method.output_type.name).SerializeToString
            handlers[method.name] = shapes[method.client_streaming, method.server_streaming](
                getattr(self, method.name), parse, None if method.name == "Read" else serialize
            )
        return grpc.method_handlers_generic_handler(DESCRIPTOR.full_name, handlers)

    @contextlib.asynccontextmanager
    async def _call(self, context: Context, needed: Role) -> AsyncIterator[None]:
        """Checks a call's token and the stream limit, and turns errors into status codes."""
        metadata = dict(context.invocation_metadata() or ())
        role = self._access.role(str(metadata.get("authorization", "")))
        if role is Role.UNAUTHENTICATED:
            await context.abort(
                grpc.StatusCode.UNAUTHENTICATED,
                "The token is missing or wrong. Pass token= or set HEADRACE_TOKEN.",
            )
        if role < needed:
            await context.abort(
                grpc.StatusCode.PERMISSION_DENIED,
                "An actor's token cannot read data, set priorities or publish weights.",
            )
        if self._open_calls >= self._config.max_streams:
            await context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"The server has {self._open_calls:,} streams open. Raise replay.max_streams.",
            )
        self._open_calls += 1
        try:
            yield
        except (RefusedError, AbortedError) as error:
            # The error is in a cycle with frames that hold the last message. Left to the garbage
            # collector, a client that is refused again and again would fill our memory.
            traceback.clear_frames(error.__traceback__)
            error.__traceback__ = error.__context__ = None
            refused = isinstance(error, RefusedError)
            code = grpc.StatusCode.FAILED_PRECONDITION if refused else grpc.StatusCode.ABORTED
            await context.abort(code, str(error))
        finally:
            self._open_calls -= 1

    async def _read_first(self, context: Context) -> Any:
        request = await self._read_with_timeout(context)
        if request is grpc.aio.EOF or not request.open.table:
            raise RefusedError("A stream's first message must have `open`, with a table.")
        return request

    async def _read_with_timeout(self, context: Context) -> Any:
        try:
            async with asyncio.timeout(self._config.credit_seconds):
                return await context.read()
        except TimeoutError:
            raise AbortedError("The client stopped sending.") from None

    async def Write(self, _: object, context: Context) -> None:
        async with self._call(context, Role.ACTOR):
            first: _WriteRequest = await self._read_first(context)
            exchange = self._state.exchange(first.open.table)
            woken = asyncio.Event()
            writer = exchange.open_writer(first.open, woken.set)

            def status() -> pb.WriteResponse:
                return pb.WriteResponse(
                    credit=writer.credit,
                    acknowledged=writer.author.accepted,
                    dropped=writer.author.dropped,
                    waiting_for=writer.waiting_for,
                    window_end=writer.window_end,
                    backlogged_writers=exchange.backlogged_writers,
                    sharing=exchange.sharing_info(),
                    slots=writer.pop_new_slots(),
                )

            async def send() -> None:
                await context.write(status())

            def handle(request: _WriteRequest) -> None:
                exchange.handle_write(writer, request.offers, request.data)

            done = False
            try:
                self._writers[writer.stream_id] = (exchange, writer)
                first_response = status()
                first_response.stream = writer.stream_id
                first_response.limits.CopyFrom(write_limits(exchange.table))
                await context.write(first_response)
                done = await _run_stream(context, writer, first, woken, handle, send)
            finally:
                del self._writers[writer.stream_id]
                exchange.close_writer(writer, is_final=done)
            if done:
                await send()

    async def WritePiece(
        self, request: tuple[pb.Piece, memoryview], context: Context
    ) -> pb.WritePieceResponse:
        async with self._call(context, Role.ACTOR):
            piece, data = request
            exchange, writer = self._writers.get(piece.stream, (None, None))
            if not exchange or not writer or writer.end_error:
                raise AbortedError("The piece's stream has ended.")
            exchange.handle_piece(writer, piece.offset, data)
            return pb.WritePieceResponse()

    async def CountUnsent(
        self, request: pb.CountUnsentRequest, context: Context
    ) -> pb.CountUnsentResponse:
        async with self._call(context, Role.ACTOR):
            self._state.exchange(request.table).count_unsent(request)
            return pb.CountUnsentResponse()

    async def Read(self, _: object, context: Context) -> None:
        async with self._call(context, Role.LEARNER):
            first: pb.ReadRequest = await self._read_first(context)
            exchange = self._state.exchange(first.open.table)
            woken = asyncio.Event()
            reader = exchange.open_reader(first.open, woken.set)

            async def send() -> None:
                if response := exchange.next_response(reader):
                    woken.set()
                    await context.write(response)

            done = False
            try:
                handle = partial(exchange.handle_read, reader)
                done = await _run_stream(context, reader, first, woken, handle, send)
            finally:
                exchange.close_reader(reader, is_final=done)

    async def UpdatePriorities(
        self, request: pb.UpdatePrioritiesRequest, context: Context
    ) -> pb.UpdatePrioritiesResponse:
        async with self._call(context, Role.LEARNER):
            table = self._state.exchange(request.table).table
            if len(request.keys) != len(request.priorities):
                raise RefusedError("There must be as many priorities as keys.")
            for priority in request.priorities:
                check_priority(priority)
            updated = table.set_priorities(zip(request.keys, request.priorities, strict=True))
            return pb.UpdatePrioritiesResponse(updated=updated)

    async def PublishWeights(self, _: object, context: Context) -> pb.PublishWeightsResponse:
        async def chunks() -> AsyncIterator[pb.WeightsChunk]:
            while (chunk := await self._read_with_timeout(context)) is not grpc.aio.EOF:
                yield chunk

        async with self._call(context, Role.LEARNER):
            await self._state.weights.upload(chunks())
            self._state.note_new_weights()
            return pb.PublishWeightsResponse()

    async def GetWeights(self, request: pb.GetWeightsRequest, context: Context) -> None:
        async with self._call(context, Role.ACTOR):
            store = self._state.weights
            limiter = self._state.download_limiter
            seconds = min(_LONGEST_WAIT_SECONDS, request.wait_seconds)
            if not (newest := await store.wait_for_newer(request.newer_than, seconds)):
                return
            if request.header_only or limiter.would_wait:  # show a waiting client we are alive
                await context.write(pb.WeightsChunk(header=newest))
            if request.header_only:
                return
            async with limiter.take(newest.size) as note_chunk:
                with contextlib.closing(store.download()) as chunks:
                    for chunk in chunks:
                        note_chunk()
                        await context.write(chunk)

    async def DrawTicket(self, _: pb.DrawTicketRequest, context: Context) -> pb.DrawTicketResponse:
        async with self._call(context, Role.ACTOR):
            self._state.tickets += 1
            return pb.DrawTicketResponse(ticket=self._state.tickets - 1)

    async def GetStats(self, request: pb.GetStatsRequest, context: Context) -> pb.GetStatsResponse:
        async with self._call(context, Role.ACTOR):
            return self._state.stats(request.by_producer, request.with_heartbeats)

    async def SendHeartbeat(self, beat: pb.Heartbeat, context: Context) -> pb.SendHeartbeatResponse:
        async with self._call(context, Role.LEARNER if beat.is_rank else Role.ACTOR):
            self._state.heartbeats.record(beat)
            return pb.SendHeartbeatResponse()

    async def SaveSnapshot(
        self, _: pb.SaveSnapshotRequest, context: Context
    ) -> pb.SaveSnapshotResponse:
        async with self._call(context, Role.LEARNER):
            if not self.snapshots:
                raise RefusedError("The server keeps no snapshots. Start it with --snapshot-dir.")
            try:
                is_saved = await self.snapshots.save_unless_recent(_SNAPSHOT_WAIT_SECONDS)
            except HeadraceError as error:
                raise RefusedError(str(error)) from None
            return pb.SaveSnapshotResponse(is_saved=is_saved)


async def _run_stream(
    context: Context,
    stream: WriterStream | ReaderStream,
    first: _Request,
    woken: asyncio.Event,
    handle: Callable[[_Request], None],
    send: Callable[[], Awaitable[None]],
) -> bool:
    """Receives and sends concurrently. Returns true if the client closed for good."""

    async def receive() -> bool:
        request: Any = first
        while request is not grpc.aio.EOF and not stream.end_error:
            handle(request)
            if request.close:
                return True
            request = None  # do not hold a message's memory while waiting for the next
            request = await context.read()
        return False

    receiver = asyncio.create_task(receive())
    receiver.add_done_callback(lambda _: woken.set())
    try:
        while True:
            await woken.wait()
            woken.clear()
            if stream.end_error:
                raise stream.end_error
            if receiver.done():
                return receiver.result()
            await send()
    finally:
        if not receiver.cancel() and not receiver.cancelled():
            receiver.exception()  # keeps asyncio from logging it as never retrieved
