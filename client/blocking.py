"""The blocking API. Each class does what its `Async` namesake does, and is documented there."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Self

from numpy.typing import ArrayLike

from .async_client import DEFAULT_TIMEOUT, AsyncClient
from .batches import AsyncBatches
from .deadline import Deadline, run
from .results import Batch, TableStats, Weights, WriterStats
from .shards import Tls
from .writer import AsyncWriter, StepBuffer, Steps, Trajectory, WriterCore


class Writer:
    """Sends trajectories to one table in the background. Made by `Client.writer`."""

    def __init__(self, core: WriterCore) -> None:
        self._inner = AsyncWriter(core)
        self._core = core

    def put(
        self,
        trajectory: Trajectory,
        *,
        policy_version: int = 0,
        priority: float = 1.0,
        steps: int | None = None,
        timeout: float | None = None,
    ) -> None:
        deadline = Deadline(timeout, self._core.connection.timeout)
        item = self._core.encode(trajectory, policy_version, priority, steps)
        if not self._core.outbox.try_add(item):  # most calls never change threads
            run(self._core.add(item, deadline))

    def flush(self, *, timeout: float | None = None) -> None:
        run(self._inner.flush(timeout=timeout))

    def stats(self) -> WriterStats:
        return self._inner.stats()

    def step_writer(self, length: int) -> "StepWriter":
        return StepWriter(self, length)

    def close(self, *, timeout: float | None = None) -> None:
        run(self._inner.close(timeout=timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        run(self._inner.__aexit__(error_type))


class StepWriter:
    """Takes one step at a time. Leaving its block writes the steps that are left."""

    def __init__(self, writer: Writer, length: int) -> None:
        self._writer = writer
        self._buffer = StepBuffer(length)

    def append(
        self,
        step: Mapping[str, ArrayLike],
        *,
        last: bool = False,
        policy_version: int = 0,
        timeout: float | None = None,
    ) -> None:
        self._put(self._buffer.append(step, policy_version, last), timeout)

    def cut(self, *, timeout: float | None = None) -> None:
        self._put(self._buffer.rest(), timeout)

    def _put(self, steps: Steps | None, timeout: float | None) -> None:
        if steps:
            self._writer.put(steps.arrays, policy_version=steps.policy_version, timeout=timeout)
            self._buffer.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.cut()


class Batches:
    """Batches from one table, fetched and decoded ahead. Made by `Client.batches`."""

    def __init__(self, inner: AsyncBatches) -> None:
        self._inner = inner

    def next(self, *, timeout: float | None = None) -> Batch:
        return run(self._inner.next(timeout=timeout))

    def acknowledge(self) -> None:
        run(self._inner.acknowledge())

    def close(self, *, timeout: float | None = None) -> None:
        run(self._inner.close(timeout=timeout))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return self.next()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        run(self._inner.__aexit__(error_type))


class Client:
    """Talks to one replay server, or to several shards. Threads may share one."""

    def __init__(
        self,
        addresses: str | Sequence[str],
        *,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._inner = AsyncClient(addresses, token=token, tls=tls, timeout=timeout)
        self.connection = self._inner.connection
        """Internal."""

    def writer(
        self, table: str, *, producer: str | None = None, buffer_bytes: int | None = None
    ) -> Writer:
        return Writer(WriterCore(self.connection, table, producer, buffer_bytes))

    def batches(
        self,
        table: str,
        batch_size: int,
        *,
        prefetch: int = 2,
        max_steps: int | None = None,
        over_all_shards: bool = False,
        timeout: float | None = None,
    ) -> Batches:
        inner = AsyncBatches(
            self.connection, table, batch_size, prefetch, max_steps, over_all_shards, timeout
        )
        return Batches(inner)

    def sample(self, table: str, batch_size: int, *, timeout: float | None = None) -> Batch:
        async def sample() -> Batch:
            batch = await self._inner.sample(table, batch_size, timeout=timeout)
            await asyncio.wait(self.connection.shards.closing_readers)  # the process may exit next
            return batch

        return run(sample())

    def update_priorities(
        self, table: str, keys: ArrayLike, priorities: ArrayLike, *, timeout: float | None = None
    ) -> int:
        return run(self._inner.update_priorities(table, keys, priorities, timeout=timeout))

    def publish_weights(
        self,
        data: bytes,
        version: int,
        *,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> None:
        run(self._inner.publish_weights(data, version, metadata=metadata, timeout=timeout))

    def weights(self, *, newer_than: int = 0, timeout: float | None = None) -> Weights:
        return run(self._inner.weights(newer_than=newer_than, timeout=timeout))

    def weights_version(self, *, timeout: float | None = None) -> int:
        return run(self._inner.weights_version(timeout=timeout))

    def stats(self, *, timeout: float | None = None) -> dict[str, TableStats]:
        return run(self._inner.stats(timeout=timeout))

    def draw_ticket(self, *, timeout: float | None = None) -> int:
        return run(self._inner.draw_ticket(timeout=timeout))

    def close(self) -> None:
        run(self._inner.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
