"""The SDK's blocking API. Each class runs its `Async` counterpart on a background event loop."""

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


class Client:
    """A client of one replay server or of several shards. Threads may share one.

    `addresses` is HOST:PORT, or several as a list or joined by commas. A name that resolves to
    several addresses stands for all of them. `token` defaults to HEADRACE_TOKEN. `timeout` is the
    default limit of each call in seconds, and `math.inf` waits for ever. The client connects when
    it is first used.
    """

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
        """The connection is internal to Headrace."""

    def writer(
        self, table: str, *, producer: str | None = None, buffer_bytes: int | None = None
    ) -> "Writer":
        """Returns a writer that sends trajectories to `table` in the background.

        `producer` is its name in the table's stats, by default this host and process. The writer
        buffers `buffer_bytes` of encoded trajectories, or a single larger one. The default is 4 MB,
        and grows to 64 MB at most on a connection with high latency.
        """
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
    ) -> "Batches":
        """Returns an iterator over batches from `table`, which fetches `prefetch` ahead.

        `timeout` applies to each batch. `max_steps` bounds the table on each shard until the server
        restarts, unless it was configured with such a bound. An on-policy learner sets it to keep
        its data fresh. With `over_all_shards`, the shards divide `max_steps` among them, and one
        exceeds its share only while a reader waits.
        """
        inner = AsyncBatches(
            self.connection, table, batch_size, prefetch, max_steps, over_all_shards, timeout
        )
        return Batches(inner)

    def sample(self, table: str, batch_size: int, *, timeout: float | None = None) -> Batch:
        """Returns one batch and acknowledges it. In a loop, `batches` is faster."""

        async def sample() -> Batch:
            batch = await self._inner.sample(table, batch_size, timeout=timeout)
            await asyncio.wait(self.connection.shards.closing_readers)  # the process may exit next
            return batch

        return run(sample())

    def update_priorities(
        self, table: str, keys: ArrayLike, priorities: ArrayLike, *, timeout: float | None = None
    ) -> int:
        """Sets the priorities of `keys`, and returns how many were still in the table."""
        return run(self._inner.update_priorities(table, keys, priorities, timeout=timeout))

    def publish_weights(
        self,
        data: bytes,
        version: int,
        *,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Replaces the weights on every shard. Versions start at 1 and only go up.

        While this client is open, it also sends them to any shard that restarts or joins late.
        """
        run(self._inner.publish_weights(data, version, metadata=metadata, timeout=timeout))

    def weights(self, *, newer_than: int = 0, timeout: float | None = None) -> Weights:
        """Returns the newest weights, as soon as their version is above `newer_than`."""
        return run(self._inner.weights(newer_than=newer_than, timeout=timeout))

    def weights_version(self, *, timeout: float | None = None) -> int:
        """Returns the newest version of the weights on any shard, or 0 if there are none."""
        return run(self._inner.weights_version(timeout=timeout))

    def stats(self, *, timeout: float | None = None) -> dict[str, TableStats]:
        """Returns the stats of every table by name, summed over the shards that answer."""
        return run(self._inner.stats(timeout=timeout))

    def draw_ticket(self, *, timeout: float | None = None) -> int:
        """Returns a number that no other caller gets from these servers, to make a seed from."""
        return run(self._inner.draw_ticket(timeout=timeout))

    def close(self) -> None:
        """Disconnects. Writers that are still open get 2 s to flush, and a loss is logged."""
        run(self._inner.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Writer:
    """Sends trajectories to one table in the background. `Client.writer` makes one."""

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
        producer: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Copies a dict of time-first arrays into the writer's buffer, waiting for room.

        `steps` defaults to the length of the shortest non-empty array. With `producer`, the table's
        stats count it under that name in place of the writer's. If this raises, the trajectory was
        not taken. It has reached a server only once `flush` returns.
        """
        deadline = Deadline(timeout, self._core.connection.timeout)
        item = self._core.encode(trajectory, policy_version, priority, steps, producer)
        if not self._core.outbox.try_add(item):  # usually there is room, and no thread switch
            run(self._core.add(item, deadline))

    def flush(self, *, timeout: float | None = None) -> None:
        """Waits until a server has accepted everything. After a timeout, sending goes on."""
        run(self._inner.flush(timeout=timeout))

    def stats(self) -> WriterStats:
        """Returns the counts of this writer's accepted, pending and dropped trajectories."""
        return self._inner.stats()

    def step_writer(self, length: int) -> "StepWriter":
        """Returns a writer that groups one environment's steps into trajectories of `length`."""
        return StepWriter(self, length)

    def close(self, *, timeout: float | None = None) -> None:
        """Flushes and disconnects. Whatever is still pending after a timeout is lost."""
        run(self._inner.close(timeout=timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        run(self._inner.__aexit__(error_type))


class StepWriter:
    """Takes one step at a time. Leaving its `with` block writes the remaining steps."""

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
        """Adds a step, and ends the trajectory if `last`. If this raises, it was not added."""
        self._put(self._buffer.append(step, policy_version, last), timeout)

    def cut(self, *, timeout: float | None = None) -> None:
        """Writes the buffered steps now, as a shorter trajectory."""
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
    """An iterator over batches that are fetched and decoded ahead. `Client.batches` makes one.

    A batch is acknowledged when you ask for the next, call `acknowledge`, or leave the `with` block
    without an exception. Until then it counts against the table's bounds, and goes back to the
    table if this process dies.
    """

    def __init__(self, inner: AsyncBatches) -> None:
        self._inner = inner

    def next(self, *, timeout: float | None = None) -> Batch:
        """Returns the next batch. A timeout loses nothing, and the iterator stays usable."""
        return run(self._inner.next(timeout=timeout))

    def acknowledge(self) -> None:
        """Marks the last batch as consumed now, which frees its room in the table."""
        run(self._inner.acknowledge())

    def close(self, *, timeout: float | None = None) -> None:
        """Acknowledges the last batch, and returns the prefetched ones to the table."""
        run(self._inner.close(timeout=timeout))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return self.next()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        run(self._inner.__aexit__(error_type))
