"""The life of the inference role: it serves whatever run replay has, until that has finished."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from pydantic import ByteSize

from ..actor.watcher import FINISHED, Publication, Watcher
from ..agents.local_inference import LocalPolicies, decode_weights
from ..agents.spec import check_allowed, policy_modules
from ..client import Client
from ..core.errors import ConfigError, format_bytes
from ..core.protocol import SERVER_OPTIONS
from ..core.settings import Count, NotNegative, Settings, Size
from ..core.stopping import Stop, Stopped, retry
from ..core.vitals import Reading, Vitals
from ..replay.access import Access
from ..replay.config import allow_many_connections
from .batcher import Batcher, RequestLayout
from .service import Run, Service

_COPIES = 3
"""A request is in memory as its message, as its arrays, and as its rows of the batch."""


class InferenceConfig(Settings):
    batch_size: Count = 1024
    """The most observations in a batch. One actor's request is never split."""
    deadline_seconds: NotNegative = 0.002
    """The longest that a request waits for others to join it."""
    max_bytes: Size = ByteSize(256_000_000)
    """The limit for the requests in memory. Actors beyond it wait, with theirs unsent."""


@dataclass
class InferenceRole:
    client: Client
    config: InferenceConfig
    allowed_modules: Collection[str]
    stop: Stop
    vitals: Vitals

    def __post_init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "policy")
        config = self.config
        self._batcher = Batcher(
            self._thread, config.batch_size, config.deadline_seconds, self.vitals
        )
        self._version = 0

    async def serve(
        self, listen: str, access: Access, ready: Callable[[str], None], exit_when_finished: bool
    ) -> None:
        """Calls `ready` with the address once actors can connect."""
        allow_many_connections()
        largest = {"grpc.max_receive_message_length": min(self.config.max_bytes, 2**31 - 1)}
        server = grpc.aio.server(options=list((dict(SERVER_OPTIONS) | largest).items()))
        service = Service(access, self._thread)
        server.add_generic_rpc_handlers([service.handler()])
        address = access.bind(server, listen)
        await server.start()
        ready(address)
        self.vitals.read = self._readings
        self.vitals.is_ready = True
        watcher = Watcher(self.client, decode_weights)
        try:
            with contextlib.suppress(Stopped):
                wait = functools.partial(watcher.wait_for_a_run, self.stop, exit_when_finished)
                joined = await asyncio.to_thread(wait)
                while not joined.finished:
                    joined = await self._serve_run(joined, watcher, service)
                self.stop.request(FINISHED)
        except Exception:
            self.stop.request("a failure", 1)  # which ends the thread that waits for weights
            raise
        finally:
            await server.stop(grace=None)
            self.client.close()
            watcher.thread.join(timeout=2)

    async def _serve_run(
        self, joined: Publication, watcher: Watcher, service: Service
    ) -> Publication:
        """Serves one run, and returns the first weights of another, or of a finished one."""
        spec = joined.spec
        policies = await asyncio.wrap_future(self._thread.submit(self._build_policies, joined))
        layouts = {
            name: RequestLayout(spec, name, policies.get(name).acting_settings(1, 0).exploration)
            for name in spec.policies
        }
        request_bytes = _COPIES * max(layout.most_bytes for layout in layouts.values())
        if not (places := self.config.max_bytes // request_bytes):
            raise ConfigError(
                f"One actor's request needs {format_bytes(request_bytes)}. "
                "Raise --max-bytes, or lower actor.envs."
            )
        batching = asyncio.create_task(self._batcher.run())
        following = asyncio.create_task(asyncio.to_thread(self._follow, joined, watcher, policies))
        service.run = Run(
            spec.first_version,
            policies,
            layouts,
            self._batcher,
            asyncio.Semaphore(places),
            bool(spec.self_play),
        )
        try:
            await asyncio.wait((batching, following), return_when=asyncio.FIRST_COMPLETED)
            if batching.done():
                batching.result()
            return following.result()
        finally:
            service.leave_run()
            batching.cancel()
            following.cancel()

    def _build_policies(self, joined: Publication) -> LocalPolicies:
        if joined.spec.actor.inference != "central":
            raise ConfigError(
                "This run's actors choose their own actions. Give the learner "
                "actor.inference=central, or do without this role."
            )
        check_allowed(policy_modules(joined.spec), self.allowed_modules)
        ticket = retry(lambda seconds: self.client.draw_ticket(timeout=seconds), self.stop, 1.0)
        pool = joined.spec.self_play
        seed = joined.seeds(ticket)[1]
        policies = LocalPolicies(
            joined.spec, ticket, seed, kept_members=pool.pool_size if pool else 0
        )
        policies.load(joined.tensors, joined.version)
        return policies

    def _follow(
        self, joined: Publication, watcher: Watcher, policies: LocalPolicies
    ) -> Publication:
        self._version = joined.version
        while True:
            newest = watcher.wait_for(self._version + 1, self.stop)
            if newest.finished or newest.spec.first_version != joined.spec.first_version:
                return newest
            policies.load(newest.tensors, newest.version)
            self._version = newest.version

    def _readings(self) -> Iterator[Reading]:
        batcher = self._batcher
        yield Reading("headrace_inference_batches_total", "Runs of the policy.", batcher.batches)
        yield Reading("headrace_inference_rows_total", "Observations answered.", batcher.rows)
        yield Reading("headrace_inference_queued", "Requests that wait for a batch.", len(batcher))
        yield Reading("headrace_inference_weights_version", "The version in use.", self._version)
