"""The prefetching batch iterator for asyncio. The blocking one wraps it."""

import functools
import random
import time
import weakref
from typing import Self

from ..core.protocol import check_integer
from ..proto import replay_pb2 as pb
from .connection import Connection
from .deadline import GRACE_SECONDS, Deadline, ForkedError
from .inbox import Inbox
from .read_link import ReadLink
from .results import Batch
from .shards import STRAGGLER_SECONDS

_SHARE_SECONDS = 0.05
"""The shards get this long to supply equal shares of a batch. Then any shard may fill it."""
_QUICK_SECONDS = 0.001
"""If the caller is back this soon, requests are merged: one per batch would cost too much."""


class AsyncBatches:
    """The asyncio form of `Batches`, which says when a batch is acknowledged."""

    def __init__(
        self,
        connection: Connection,
        table: str,
        batch_size: int,
        prefetch: int,
        max_steps: int | None,
        over_all_shards: bool,
        timeout: float | None,
    ) -> None:
        self._timeout = Deadline(timeout, connection.timeout).seconds
        check_integer("batch_size", batch_size, lowest=1, bits=32)
        check_integer("prefetch", prefetch, lowest=0, bits=16)
        check_integer("max_steps", max_steps or 0, lowest=0)
        opening = pb.ReadOpen(table=table, batch_size=batch_size, max_steps=max_steps or 0)
        self._connection = connection  # this reference keeps the connection open
        self._inbox = Inbox(connection.shards, opening, over_all_shards)
        connection.inboxes.add(self._inbox)
        self._prefetch = prefetch
        self._awaited = f"a batch of {batch_size:,} from table {table!r}"
        self._current: dict[ReadLink, list[int]] = {}
        self._next_deadlock_check = self._quick_until = 0.0
        self._was_deadlocked = False
        close = functools.partial(self._inbox.close, GRACE_SECONDS)
        weakref.finalize(self, connection.shards.finish_later, close).atexit = False

    async def next(self, *, timeout: float | None = None) -> Batch:
        """Returns the next batch. A timeout loses nothing, and the iterator stays usable."""
        inbox = self._inbox
        deadline = Deadline(timeout, self._timeout)
        if self._connection.shards.is_forked:
            raise ForkedError
        self._acknowledge_current()
        if inbox.ready and time.monotonic() < self._quick_until:
            inbox.linger()
        else:
            inbox.send_now()
        if not self._has_batch():
            await self._wait(deadline)
        batch, self._current = inbox.ready.popleft()
        for link, numbers in self._current.items():
            link.taken += len(numbers)
        inbox.request(self._prefetch)
        self._was_deadlocked = False
        self._quick_until = time.monotonic() + _QUICK_SECONDS
        return batch

    def _has_batch(self) -> bool:
        if self._inbox.failure and not self._inbox.ready:
            raise self._inbox.failure.with_traceback(None)
        return bool(self._inbox.ready)

    async def _wait(self, deadline: Deadline) -> None:
        inbox = self._inbox
        ahead = self._prefetch + 1  # ask for the prefetch too, which saves a message later
        inbox.request(ahead)
        while not await inbox.changed.until(self._has_batch, min(_SHARE_SECONDS, deadline.left())):
            inbox.request(ahead, from_any_shard=True)
            if not deadline.left():
                raise deadline.error(self._awaited, inbox.reasons())
            if time.monotonic() >= self._next_deadlock_check:
                # The jitter keeps readers that block each other from all backing off at once.
                self._next_deadlock_check = time.monotonic() + random.uniform(0.5, 1.5)
                is_lasting = self._was_deadlocked
                self._was_deadlocked = inbox.is_deadlocked()
                if is_lasting and self._was_deadlocked:
                    self._was_deadlocked = False
                    await inbox.break_deadlock()

    async def acknowledge(self) -> None:
        """Marks the last batch as consumed now, which frees its room in the table."""
        self._acknowledge_current()
        self._inbox.send_now()

    def _acknowledge_current(self) -> None:
        for link, numbers in self._current.items():
            link.acknowledge(numbers[-1] + 1)
        self._current = {}

    async def close(self, *, timeout: float | None = None) -> None:
        """Acknowledges the last batch, and returns the prefetched ones to the table."""
        await self.acknowledge()
        await self._disconnect(timeout)

    async def _disconnect(self, timeout: float | None) -> None:
        left = Deadline(timeout, self._timeout).left()
        await self._inbox.close(max(GRACE_SECONDS, min(left, STRAGGLER_SECONDS)))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        return await self.next()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        await (self.close() if error_type is None else self._disconnect(0))
