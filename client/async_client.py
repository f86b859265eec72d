"""The SDK's client for asyncio. The blocking client wraps it."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ..core.codec import as_bytes
from ..core.errors import RefusedError
from ..core.protocol import check_priority
from ..proto import replay_pb2 as pb
from .batches import AsyncBatches
from .connection import Connection
from .deadline import GRACE_SECONDS, Deadline
from .results import Batch, TableStats, Weights, sum_tables
from .shards import Shard, Tls
from .weights import Fetcher, Publisher
from .writer import AsyncWriter, WriterCore

DEFAULT_TIMEOUT = 60.0
_KEYS_PER_REQUEST = 10_000


class AsyncClient:
    """The asyncio form of `Client`, which documents the arguments of every method."""

    def __init__(
        self,
        addresses: str | Sequence[str],
        *,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.connection = Connection(addresses, token, tls, timeout)
        """The connection is internal to Headrace."""
        self._shards = self.connection.shards
        self._timeout = self.connection.timeout
        self._publisher = Publisher(self._shards)
        self._fetcher = Fetcher(self._shards)

    def writer(
        self, table: str, *, producer: str | None = None, buffer_bytes: int | None = None
    ) -> AsyncWriter:
        """Returns a writer that sends trajectories to `table` in the background."""
        return AsyncWriter(WriterCore(self.connection, table, producer, buffer_bytes))

    def batches(
        self,
        table: str,
        batch_size: int,
        *,
        prefetch: int = 2,
        max_steps: int | None = None,
        over_all_shards: bool = False,
        timeout: float | None = None,
    ) -> AsyncBatches:
        """Returns an iterator over batches from `table`, which fetches `prefetch` ahead."""
        return AsyncBatches(
            self.connection, table, batch_size, prefetch, max_steps, over_all_shards, timeout
        )

    async def sample(self, table: str, batch_size: int, *, timeout: float | None = None) -> Batch:
        """Returns one batch and acknowledges it. In a loop, `batches` is faster."""
        deadline = Deadline(timeout, self._timeout)
        batches = self.batches(table, batch_size, prefetch=0)
        async with contextlib.AsyncExitStack() as unless_taken:
            await unless_taken.enter_async_context(batches)
            batch = await batches.next(timeout=deadline.seconds or GRACE_SECONDS)
            unless_taken.pop_all()
        # Nothing is awaited from here on, so a cancellation cannot lose an acknowledged batch.
        closing = asyncio.create_task(batches.close(timeout=deadline.left()))
        self._shards.closing_readers.add(closing)
        closing.add_done_callback(self._shards.closing_readers.discard)
        return batch

    async def update_priorities(
        self, table: str, keys: ArrayLike, priorities: ArrayLike, *, timeout: float | None = None
    ) -> int:
        """Sets the priorities of `keys`, and returns how many were still in the table."""
        deadline = Deadline(timeout, self._timeout)
        key_list = np.asarray(keys, np.uint64).ravel().tolist()
        values = np.asarray(priorities, np.float64).ravel().tolist()
        if len(key_list) != len(values):
            raise RefusedError(f"There are {len(key_list)} keys but {len(values)} priorities.")
        for value in values:
            check_priority(value)

        async def update(shard: Shard) -> int:
            updated = 0
            for start in range(0, len(values) or 1, _KEYS_PER_REQUEST):
                part = slice(start, start + _KEYS_PER_REQUEST)
                request = pb.UpdatePrioritiesRequest(
                    table=table, keys=key_list[part], priorities=values[part]
                )
                response = await shard.stub.UpdatePriorities(
                    request, metadata=shard.metadata, timeout=deadline.for_rpc()
                )
                updated += response.updated
            return updated

        def has_all(counts: list[int]) -> bool:
            return sum(counts) >= len(values)

        awaited = "priorities to be updated"
        return sum(await self._shards.ask_all(update, deadline, awaited, has_all))

    async def publish_weights(
        self,
        data: bytes,
        version: int,
        *,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Replaces the weights on every shard. Versions start at 1 and only go up."""
        deadline = Deadline(timeout, self._timeout)
        await self._publisher.publish(
            as_bytes("The weights", data), version, metadata or {}, deadline
        )

    async def weights(self, *, newer_than: int = 0, timeout: float | None = None) -> Weights:
        """Returns the newest weights, as soon as their version is above `newer_than`."""
        return await self._fetcher.fetch(newer_than, Deadline(timeout, self._timeout))

    async def weights_version(self, *, timeout: float | None = None) -> int:
        """Returns the newest version of the weights on any shard, or 0 if there are none."""
        return max(answer.weights_version for answer in await self._stats(False, timeout))

    async def stats(self, *, timeout: float | None = None) -> dict[str, TableStats]:
        """Returns the stats of every table by name, summed over the shards that answer."""
        return sum_tables(await self._stats(True, timeout))

    async def _stats(self, by_producer: bool, timeout: float | None) -> list[pb.GetStatsResponse]:
        deadline = Deadline(timeout, self._timeout)
        request = pb.GetStatsRequest(by_producer=by_producer)
        answers = await self._shards.call_all(lambda s: s.stub.GetStats, request, deadline, "stats")
        return list(answers.values())

    async def draw_ticket(self, *, timeout: float | None = None) -> int:
        """Returns a number that no other caller gets from these servers, to make a seed from."""
        deadline = Deadline(timeout, self._timeout)

        async def draw(shard: Shard) -> int:
            known = self._shards.known
            response = await shard.stub.DrawTicket(
                pb.DrawTicketRequest(), metadata=shard.metadata, timeout=deadline.for_rpc()
            )
            return response.ticket * len(known) + known.index(shard)

        return min(await self._shards.ask_all(draw, deadline, "a ticket"))

    async def close(self) -> None:
        """Disconnects. Writers that are still open get 2 s to flush, and a loss is logged."""
        await self.connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
