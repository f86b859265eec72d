"""The server that outside simulators call, in an actor and in `headrace serve`.

It checks each request and enforces the limits, so that only sound calls reach `Simulators`. It runs
on the SDK's event loop, because gRPC needs a single loop in a process.
"""

import asyncio
import contextlib
import logging
import time
import urllib.parse
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from ..client.deadline import run
from ..client.values import Codecs, are_equal, check_reward
from ..core.errors import RefusedError
from ..core.protocol import SERVER_OPTIONS
from ..core.signature import check_name
from ..core.space_config import SpaceConfig
from ..core.spaces import EnvConfig, Layout, Spaces
from ..core.vitals import Reading
from ..envs.conversion import MAX_INFO_NAMES, numbers_in
from ..envs.layout import ActionRange, leaves
from ..envs.simulators import Call, Simulator, Simulators
from ..proto import policy_pb2 as pb
from ..replay.access import Role, SimulatorAccess
from ..replay.config import allow_many_connections
from ..replay.server import add_health_and_reflection

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
Code = grpc.StatusCode

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Policy"].full_name
_BYTES_PER_NUMBER = 9  # a double, and a tag if the sender does not pack them
_SPARE_REQUEST_BYTES = 64 * 1024
"""A request has this much room for names and `info`, beside its numbers."""
_BURST_SECONDS = 1.0
"""A simulator that has been slower than its limit may catch up on this much time at once."""
_IDLE_CONNECTION_MS = 60_000
_GRACE_SECONDS = 1.0
_REFUSALS = ("token", "full", "invalid", "silent")
_TYPES = {
    "Box": pb.Space.BOX,
    "Discrete": pb.Space.DISCRETE,
    "MultiDiscrete": pb.Space.MULTI_DISCRETE,
    "MultiBinary": pb.Space.MULTI_BINARY,
    "Dict": pb.Space.DICT,
    "Tuple": pb.Space.TUPLE,
}


def describe_policy(
    spaces: Spaces, config: EnvConfig, unread: Collection[str]
) -> pb.DescribeResponse:
    """Returns the spaces as simulators see them, with the size of the largest request."""
    assert spaces.observation_layout
    assert spaces.action_layout
    masks = (part for part in spaces.observations.values() if part.kind == "mask")
    description = pb.DescribeResponse(
        observation_space=_space(
            spaces.observation_layout, "observation", config.observation_space, unread
        ),
        action_space=_space(spaces.action_layout, "action", None, ()),
        mask_size=sum(part.shape[0] for part in masks),
    )
    codecs = Codecs(description)
    numbers = codecs.observation.size + codecs.action.size + codecs.mask_size
    description.max_request_bytes = _BYTES_PER_NUMBER * numbers + _SPARE_REQUEST_BYTES
    return description


def _space(
    layout: Layout, name: str, declared: SpaceConfig | None, unread: Collection[str]
) -> pb.Space:
    """Describes one space. A layout lacks an observation's bounds, so `declared` gives them."""
    space = pb.Space(
        type=_TYPES[layout.type],
        shape=layout.shape,
        dtype=layout.dtype,
        key=str(layout.key),
        key_is_integer=isinstance(layout.key, int),
        is_optional=all(leaf.name in unread for leaf in leaves(layout, name)),
    )
    for child in layout.children:
        if child.type != "Text":
            inner = declared.spaces.get(str(child.key)) if declared else None
            space.parts.append(_space(child, f"{name}.{child.key}", inner, unread))
    bounds: Any = ()
    if layout.sizes:
        bounds = (layout.starts, np.add(layout.starts, layout.sizes) - 1)
    elif layout.type == "MultiBinary":
        bounds = (0, 1)
    elif layout.low:
        bounds = ActionRange.of(layout)[2:]
    elif declared and declared.type == "box":
        bounds = declared.bounds()
    for numbers, bound in zip((space.low, space.high), map(np.ravel, bounds), strict=False):
        numbers.extend((bound[:1] if (bound == bound[0]).all() else bound).astype(float).tolist())
    return space


@dataclass(eq=False, slots=True)
class _Stream:
    """This is what the event loop knows of one simulator."""

    name: str
    timer: asyncio.Timeout
    """The timer ends the stream when the simulator falls silent, or when the server stops."""
    simulator: Simulator = field(default_factory=Simulator)
    is_playing: bool = False
    action: Any = None
    info: dict[str, float] = field(default_factory=dict)
    next_turn: float = 0.0
    """At the highest rate allowed, the next request is due at this time of `time.monotonic`."""


class PolicyServer:
    """Listens for simulators until it is closed. A rollout answers them through `simulators`."""

    def __init__(
        self,
        spaces: Spaces,
        config: EnvConfig,
        listen: str,
        access: SimulatorAccess,
        unread: Collection[str] = (),
        shares_port: bool = False,
    ) -> None:
        """Starts listening.

        Args:
            spaces: the policy's spaces.
            config: gives the limits.
            listen: the HOST:PORT to listen at. `address` has the port that was chosen.
            access: the token and the TLS files.
            unread: the observation parts that simulators may leave out.
            shares_port: whether other processes may listen there too, and share the simulators.
        """
        allow_many_connections()
        self.simulators = Simulators(spaces, config.max_simulators, unread)
        self._config = config
        self._access = access
        self._description = describe_policy(spaces, config, unread)
        self._codecs = Codecs(self._description)
        self._streams: set[_Stream] = set()
        self._refused: Counter[str] = Counter()
        self._farewell: tuple[Code, str] | None = None
        self.address = run(self._start(listen, shares_port))

    async def _start(self, listen: str, shares_port: bool) -> str:
        options = dict(SERVER_OPTIONS) | {
            "grpc.max_receive_message_length": self._description.max_request_bytes,
            "grpc.max_connection_idle_ms": _IDLE_CONNECTION_MS,
            "grpc.so_reuseport": int(shares_port),
            # gRPC would cancel some calls when a thousand simulators connect at once.
            "grpc.server.max_pending_requests": 1000 + 2 * self._config.max_simulators,
            "grpc.server.max_pending_requests_hard_limit": 3000 + 2 * self._config.max_simulators,
        }
        self._server = server = grpc.aio.server(options=list(options.items()))
        handlers: dict[str, Any] = {
            "Play": grpc.stream_stream_rpc_method_handler(self.Play),
            "Describe": grpc.unary_unary_rpc_method_handler(self.Describe),
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)]
        )
        self._health = await add_health_and_reflection(server, SERVICE_NAME)
        address = self._access.bind(server, listen)
        await server.start()
        return address

    def close(self, is_finished: bool = False) -> None:
        """Tells every simulator whether the run has finished or may come back, and stops."""
        farewell = (Code.UNAVAILABLE, "The server is stopping.")
        if is_finished:
            text = "The run has finished. `headrace serve RUN_DIR` offers its policy."
            farewell = (Code.OUT_OF_RANGE, text)
        run(self._stop(farewell))

    async def _stop(self, farewell: tuple[Code, str]) -> None:
        self._farewell = farewell
        for stream in self._streams:
            if not stream.timer.expired():
                stream.timer.reschedule(0)
        await self._health.enter_graceful_shutdown()
        await self._server.stop(_GRACE_SECONDS)

    async def Describe(self, _: bytes, context: Context) -> bytes:
        await self._check_token(context)
        return self._description.SerializeToString()

    async def Play(self, _: object, context: Context) -> None:
        await self._check_token(context)
        if self._farewell:
            await context.abort(*self._farewell)
        if len(self._streams) >= self._config.max_simulators:
            text = (
                f"The server has its {len(self._streams):,} simulators. Raise env.max_simulators."
            )
            await self._refuse(context, "full", Code.RESOURCE_EXHAUSTED, text)
        seconds = self._config.timeout_seconds
        stream = _Stream(_host_of(context), asyncio.timeout(seconds))
        try:
            with self._registered(stream):
                async with stream.timer:
                    await self._answer_requests(stream, context)
            return
        except TimeoutError:
            text = f"The simulator was silent for {seconds:g} s. Raise env.timeout_seconds."
            refusal = ("silent", Code.ABORTED, text)
        except RefusedError as error:
            refusal = ("invalid", Code.INVALID_ARGUMENT, str(error))
        if self._farewell:
            await context.abort(*self._farewell)
        kind = {"kind": f"simulator {refusal[0]}"}
        log.warning("Ended the stream of %r: %s", stream.name, refusal[2], extra=kind)
        await self._refuse(context, *refusal)

    @contextlib.contextmanager
    def _registered(self, stream: _Stream) -> Iterator[None]:
        self._streams.add(stream)
        try:
            yield
        finally:
            self._streams.remove(stream)
            self.simulators.leave(stream.simulator)

    async def _check_token(self, context: Context) -> None:
        metadata = dict(context.invocation_metadata() or ())
        if self._access.role(str(metadata.get("authorization", ""))) is Role.UNAUTHENTICATED:
            text = "The token is missing or wrong. Pass token= or set HEADRACE_SIMULATOR_TOKEN."
            await self._refuse(context, "token", Code.UNAUTHENTICATED, text)

    async def _refuse(self, context: Context, reason: str, code: Code, text: str) -> None:
        self._refused[reason] += 1
        await context.abort(code, text)

    async def _answer_requests(self, stream: _Stream, context: Context) -> None:
        """Reads each request only after answering the last, so a flood waits at its sender."""
        seconds = self._config.timeout_seconds
        while (raw := await context.read()) is not grpc.aio.EOF:
            call = self._read_call(stream, raw)
            if (early := self._take_turn(stream)) > 0:
                self._allow_silence(stream, None)
                await asyncio.sleep(early)
                self._allow_silence(stream, seconds)
            stream.action = await self.simulators.ask(call)
            response = pb.PlayResponse()
            if stream.is_playing:
                self._codecs.action.write(stream.action, response.action)
            await context.write(response.SerializeToString())
            # Between episodes there is no limit: resetting a robot takes as long as it takes.
            self._allow_silence(stream, seconds if stream.is_playing else None)

    def _take_turn(self, stream: _Stream) -> float:
        """Returns by how many seconds this request is ahead of the highest rate allowed."""
        now = time.monotonic()
        turn = max(stream.next_turn, now - _BURST_SECONDS)
        stream.next_turn = turn + 1 / self._config.max_steps_per_second
        return turn - now

    def _allow_silence(self, stream: _Stream, seconds: float | None) -> None:
        if not (self._farewell or stream.timer.expired()):
            now = asyncio.get_running_loop().time()
            stream.timer.reschedule(None if seconds is None else now + seconds)

    def _read_call(self, stream: _Stream, raw: bytes) -> Call:
        try:
            request = pb.PlayRequest.FromString(raw)
        except DecodeError:
            raise RefusedError("A request is not a PlayRequest of policy.proto.") from None
        if not (kind := request.WhichOneof("kind")):
            raise RefusedError("A request must hold one of `begin`, `step` and `end`.")
        message = getattr(request, kind)
        call = Call(stream.simulator, kind)
        if kind == "begin":
            self._read_beginning(stream, message, call)
        elif stream.is_playing:
            self._read_outcome(stream, message, call)
        else:
            raise RefusedError(f"No episode is going on. Send `begin` before `{kind}`.")
        if kind != "end" or call.truncated or message.HasField("observation"):
            call.observation = self._codecs.observation.decode(message.observation)
        if message.mask:
            self._codecs.check_mask(message.mask)
            call.mask = np.array(message.mask[:])
        stream.is_playing = kind != "end"
        return call

    def _read_beginning(self, stream: _Stream, message: pb.Begin, call: Call) -> None:
        if message.simulator:
            check_name("A simulator's name", message.simulator)
            stream.name = message.simulator
        stream.info = {}
        call.name = stream.name
        call.is_evaluation = message.evaluation
        call.is_resumed = message.resumed

    def _read_outcome(self, stream: _Stream, message: pb.Step | pb.End, call: Call) -> None:
        call.reward = check_reward(message.reward)
        if message.HasField("taken"):
            taken = self._codecs.taken.decode(message.taken)
            call.taken = None if are_equal(taken, stream.action) else taken
        if message.info:
            for name, number in numbers_in(dict(message.info)).items():
                if name in stream.info or len(stream.info) < MAX_INFO_NAMES:
                    stream.info[name] = number
        if isinstance(message, pb.End):
            call.truncated = message.truncated
            call.info = stream.info

    def readings(self) -> Iterator[Reading]:
        seen = self.simulators
        yield Reading("headrace_simulators", "Simulators that are connected.", seen.connected)
        for name, meaning, count in (
            ("steps", "Steps that simulators have reported.", seen.steps),
            ("episodes", "Episodes that were played to their end.", seen.episodes),
            ("broken_episodes", "Episodes that a simulator left unfinished.", seen.broken_episodes),
            ("overrides", "Steps in which another action was applied.", seen.overrides),
        ):
            yield Reading(f"headrace_simulator_{name}_total", meaning, count)
        for reason in _REFUSALS:
            name = "headrace_simulator_refusals_total"
            yield Reading(
                name, "Calls ended by the server.", self._refused[reason], {"reason": reason}
            )


def _host_of(context: Context) -> str:
    """Returns the caller's IP address, which gRPC gives as in `ipv4:127.0.0.1:5000`."""
    host = urllib.parse.unquote(context.peer()).partition(":")[2].rpartition(":")[0]
    return host.strip("[]") or "simulator"
