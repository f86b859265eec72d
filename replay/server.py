"""Runs the replay server until it is asked to stop."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..core.protocol import SERVER_OPTIONS
from ..core.stopping import Stop
from ..core.vitals import Vitals
from .access import Access
from .config import ReplayConfig, allow_many_connections, check_budget_fits
from .service import DESCRIPTOR, Service
from .snapshots import Snapshots
from .state import State, readings

_TICK_SECONDS = 0.1
_TICKS_PER_READING = 5
_STUCK_SECONDS = 30.0
_LINGER_SECONDS = 10.0
"""The server stays up this long after a run finishes, so that its actors can find out."""


async def serve(
    config: ReplayConfig,
    listen: str,
    access: Access,
    stop: Stop,
    ready: Callable[[str], None],
    vitals: Vitals,
    exit_when_finished: bool,
) -> None:
    """Serves until `stop`. Calls `ready` with the address once clients can connect."""
    check_budget_fits(config)
    allow_many_connections()
    state = State(config)
    server = grpc.aio.server(options=SERVER_OPTIONS)
    service = Service(state, config, access)
    server.add_generic_rpc_handlers([service.handler()])
    health_service = await add_health_and_reflection(server, DESCRIPTOR.full_name)
    address = access.bind(server, listen)
    snapshots = Snapshots(config.snapshot_dir, state) if config.snapshot_dir else None
    if snapshots:
        snapshots.restore()
        service.snapshots = snapshots
    vitals.mark_start(readings(state))
    await server.start()
    ready(address)

    saver = snapshots and asyncio.create_task(snapshots.save_every(config.snapshot_seconds, stop))
    try:
        await _tick_loop(state, stop, vitals, exit_when_finished)
    finally:
        vitals.is_ready = False
        vitals.alive_until = math.inf
        await health_service.enter_graceful_shutdown()
        await server.stop(grace=None)
    if snapshots and saver:
        await saver
        await snapshots.save_last()


async def add_health_and_reflection(
    server: grpc.aio.Server, service: str
) -> "health.aio.HealthServicer":
    """Adds gRPC's standard services, which need no token, and returns the one for health."""
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    await health_service.set(service, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [service, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    return health_service


async def _tick_loop(state: State, stop: Stop, vitals: Vitals, exit_when_finished: bool) -> None:
    # Final weights restored from a snapshot do not stop the server: their run may be resuming.
    restored = state.weights.version
    last_unfinished = time.monotonic()
    for tick in itertools.count():
        now = time.monotonic()
        if tick % _TICKS_PER_READING == 0:  # a copy, since another thread serves the metrics
            vitals.read = list(readings(state)).copy
        vitals.is_ready = True
        vitals.alive_until = now + _STUCK_SECONDS
        if not state.is_finished or state.weights.version == restored:
            last_unfinished = now
        if exit_when_finished and now - last_unfinished >= _LINGER_SECONDS:
            stop.request("the run has finished")
        if stop:
            return
        await asyncio.sleep(_TICK_SECONDS)
        state.busy.note_tick(_TICK_SECONDS)
        for exchange in state.exchanges.values():
            exchange.tick()
