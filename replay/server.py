"""Runs the replay server until it is asked to stop."""

import asyncio
from collections.abc import Callable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..core.errors import ConfigError
from ..core.stopping import Stop
from ..core.transport import SERVER_OPTIONS, join_address, split_address
from .access import Access
from .config import ReplayConfig
from .service import DESCRIPTOR, Service
from .snapshots import Snapshots
from .state import State

_SERVICE_NAME = DESCRIPTOR.full_name
_TICK_SECONDS = 0.1


async def serve(
    config: ReplayConfig, listen: str, access: Access, stop: Stop, ready: Callable[[str], None]
) -> None:
    """Calls `ready` with the address once clients can connect."""
    state = State(config)
    server = grpc.aio.server(options=SERVER_OPTIONS)
    server.add_generic_rpc_handlers([Service(state, config, access).handler()])
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    await health_service.set(_SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [_SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    address = _bind(server, listen, access)
    snapshots = Snapshots(config.snapshot_dir, state) if config.snapshot_dir else None
    if snapshots:
        snapshots.restore()
    await server.start()
    ready(address)

    saver = snapshots and asyncio.create_task(snapshots.save_every(config.snapshot_seconds, stop))
    try:
        while not stop:
            await asyncio.sleep(_TICK_SECONDS)
            for exchange in state.exchanges.values():
                exchange.tick()
    finally:
        await health_service.enter_graceful_shutdown()
        await server.stop(grace=None)
    if snapshots and saver:
        await saver
        await snapshots.save()


def _bind(server: grpc.aio.Server, listen: str, access: Access) -> str:
    host, port = split_address(listen)
    access.check_host(host)
    credentials = access.credentials()
    try:
        if credentials:
            port = server.add_secure_port(join_address(host, port), credentials)
        else:
            port = server.add_insecure_port(join_address(host, port))
    except RuntimeError:
        raise ConfigError(
            f"Cannot listen on {listen}: the port is taken, or the address is not this "
            "machine's. Change --listen."
        ) from None
    return join_address(host, port)
