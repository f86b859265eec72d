"""Gives out a table's slots in shared memory, and keeps their pages within a bound."""

from collections import deque

from ..core.shared_memory import LARGEST_SHARED, NO_SLOT, SMALLEST_SHARED, SharedMemory
from ..proto import replay_pb2 as pb
from .config import TableConfig
from .item import Item


class Slots:
    def __init__(self, config: TableConfig) -> None:
        self._bound = min(config.max_shared_bytes or 0, config.max_bytes)
        self._max_items = config.max_items
        # Twice what can be in use, for those that are retired.
        self._count = 2 * (self._bound // SMALLEST_SHARED)
        # A buffer needs its bytes for more steps, and a flood would mostly be written in vain.
        is_queue = config.sample_limit == 1 and config.full_policy == "block"
        self.memory = SharedMemory.create(self._count) if is_queue and self._count else None
        self._idle: deque[tuple[int, int]] = deque()
        """Slots that keep their pages, since new ones cost more than the copy, with their sizes."""
        self._emptied: list[int] = []
        self._never_used = 0
        self._used_bytes = self._idle_bytes = 0

    def invitation(self, max_steps: int | None) -> pb.Sharing | None:
        """For payloads so small that the table is full of steps or items before it is of bytes.

        Compressing those would make room for nothing more.
        """
        if not self.memory or not self._has_a_slot():
            return None
        return pb.Sharing(
            memory=self.memory.address,
            bytes_for_an_item=self._bound // self._max_items if self._max_items else 0,
            bytes_for_a_step=self._bound // max_steps if max_steps else 0,
        )

    def _has_a_slot(self) -> bool:
        return bool(self._idle or self._emptied) or self._never_used < self._count

    def assign(self, item: Item) -> None:
        """Leaves it with no slot if there is no room. It then comes in the stream."""
        fits = SMALLEST_SHARED <= item.size <= min(LARGEST_SHARED, self._bound - self._used_bytes)
        if not self.memory or not fits or not self._has_a_slot():
            return
        if self._idle:
            item.slot, size = self._idle.pop()  # the one most likely to be in a cache
            self._idle_bytes -= size
            if size > item.size:
                self.memory.shrink(item.slot, item.size)
        elif self._emptied:
            item.slot = self._emptied.pop()
        else:
            item.slot = self._never_used
            self._never_used += 1
        self._used_bytes += item.size
        while self._used_bytes + self._idle_bytes > self._bound:
            slot, size = self._idle.popleft()
            self._idle_bytes -= size
            self.memory.shrink(slot, 0)
            self._emptied.append(slot)

    def seal(self, item: Item) -> None:
        assert self.memory
        self.memory.stamp(item.slot, item.key)
        item.chunks = (self.memory.view(item.slot, item.size),)

    def free(self, item: Item) -> None:
        assert self.memory
        self.memory.stamp(item.slot)  # for a reader that was given up, and is still copying
        self._idle.append((item.slot, item.size))
        self._idle_bytes += item.size
        self._used_bytes -= item.size
        item.slot = NO_SLOT

    def retire(self, item: Item) -> None:
        """Never gives the slot out again: its writer may only be frozen, and write there yet."""
        assert self.memory
        self.memory.shrink(item.slot, 0)
        self._used_bytes -= item.size
        item.slot = NO_SLOT
