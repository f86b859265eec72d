"""The gRPC methods, and the bound on the requests that are in memory."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np

from ..agents.inference import CURRENT, Policies
from ..client.inference import to_array, to_arrays, to_message, to_messages
from ..core.errors import RefusedError
from ..proto import inference_pb2 as pb
from ..replay.access import Access, Role
from .batcher import Batcher, Request, RequestLayout

Context = grpc.aio.ServicerContext[Any, Any]

_READ_SECONDS = 10.0
"""An actor that froze while it sent keeps its place in the queue for this long."""


@dataclass
class Run:
    first_version: int
    policies: Policies
    layouts: Mapping[str, RequestLayout]
    batcher: Batcher
    places: asyncio.Semaphore
    has_pool: bool


Method = Callable[[Run, pb.InferenceRequest, str], Awaitable[pb.InferenceResponse]]


class Service:
    def __init__(self, access: Access, thread: Executor) -> None:
        self.run: Run | None = None
        self._access = access
        self._thread = thread
        self._calls: set[asyncio.Task[Any] | None] = set()

    def handler(self) -> grpc.GenericRpcHandler:
        """Returns the methods, each as a stream, so that a request is read once it has a place."""
        methods = {
            "GetActingSettings": self._acting_settings,
            "Act": self._act,
            "Prioritize": self._prioritize,
        }
        handlers = {
            name: grpc.stream_unary_rpc_method_handler(
                self._admitting(method),
                pb.InferenceRequest.FromString,
                pb.InferenceResponse.SerializeToString,
            )
            for name, method in methods.items()
        }
        return grpc.method_handlers_generic_handler("headrace.v1.Inference", handlers)

    def leave_run(self) -> None:
        """Ends the calls that wait for its policy. Their actors will ask again."""
        self.run = None
        for call in filter(None, self._calls):
            call.cancel()

    def _admitting(self, method: Method) -> Callable[[Any, Any], Any]:
        async def call(_: object, context: Context) -> pb.InferenceResponse:
            metadata = dict(context.invocation_metadata() or ())
            if self._access.role(str(metadata.get("authorization", ""))) is Role.UNAUTHENTICATED:
                text = "The token is not the inference role's. Give both the same HEADRACE_TOKEN."
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, text)
            run = self.run
            self._calls.add(task := asyncio.current_task())
            try:
                if run and (response := await self._answer(run, method, context)) is not None:
                    return response
            except RefusedError as error:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            except asyncio.CancelledError:
                if run is self.run:
                    raise
            finally:
                self._calls.remove(task)
            return await context.abort(grpc.StatusCode.ABORTED, "it has no weights of this run yet")

        return call

    async def _answer(
        self, run: Run, method: Method, context: Context
    ) -> pb.InferenceResponse | None:
        async with run.places:
            try:
                async with asyncio.timeout(_READ_SECONDS):
                    request: Any = await context.read()
            except TimeoutError:
                await context.abort(grpc.StatusCode.ABORTED, "the request came too slowly")
            if request is grpc.aio.EOF or request.run != run.first_version:
                return None
            if request.policy not in run.layouts:
                raise RefusedError(f"The run has no policy {request.policy!r}.")
            if request.HasField("member") and not run.has_pool:
                raise RefusedError("The run has no self-play, and so no pool.")
            response = await method(run, request, context.peer())
            response.offered = run.policies.offered
            return response

    async def _acting_settings(
        self, run: Run, request: pb.InferenceRequest, _: str
    ) -> pb.InferenceResponse:
        run.layouts[request.policy].check_count(request.copies)
        inference = run.policies.get(request.policy)
        exploration, reported, extras = await asyncio.wrap_future(
            self._thread.submit(inference.acting_settings, request.copies, request.ticket)
        )
        empty = {name: np.empty((0, *extra.shape), extra.dtype) for name, extra in extras.items()}
        return pb.InferenceResponse(
            outputs=to_messages(exploration),
            records=to_messages(empty),
            reported=(reported.start, reported.stop, reported.step),
        )

    async def _act(
        self, run: Run, message: pb.InferenceRequest, caller: str
    ) -> pb.InferenceResponse:
        state = to_array(message.state) if message.HasField("state") else None
        member = message.member if message.HasField("member") else CURRENT
        inference = run.policies.get(message.policy, member)
        request = Request(inference, to_arrays(message.inputs), state, message.greedy)
        run.layouts[message.policy].check(request)
        answer = await run.batcher.act(request, caller)
        return pb.InferenceResponse(
            outputs=to_messages(answer.actions),
            records=to_messages(answer.records),
            state=None if answer.state is None else to_message(answer.state),
            version=answer.version,
        )

    async def _prioritize(
        self, run: Run, request: pb.InferenceRequest, _: str
    ) -> pb.InferenceResponse:
        inference = run.policies.get(request.policy)
        work = self._thread.submit(inference.priorities, to_arrays(request.inputs))
        try:
            found = await asyncio.wrap_future(work)
        except Exception as error:  # as UNKNOWN, the actor would ask again for ever
            raise RefusedError(f"The policy's `priorities` raised {error!r}.") from None
        return pb.InferenceResponse(
            outputs={} if found is None else {"priority": to_message(found)}
        )
