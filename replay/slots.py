"""Gives out a table's slots in shared memory, and keeps their pages within a bound."""

from ..core.shared_memory import LARGEST_SHARED, NO_SLOT, SMALLEST_SHARED, SharedMemory, footprint
from ..proto import replay_pb2 as pb
from .config import TableConfig
from .ledger import Item


class Slots:
    """A slot keeps its pages while the bound allows, since new ones cost more than the copy."""

    def __init__(self, config: TableConfig) -> None:
        self._bound = min(config.max_shared_bytes or 0, config.max_bytes)
        self._max_items = config.max_items
        count = 2 * (self._bound // SMALLEST_SHARED)  # half are to replace those that are retired
        # A buffer needs its bytes for more steps, and a flood would mostly be written in vain.
        is_queue = config.sample_limit == 1 and config.full_policy == "block"
        self.memory = SharedMemory.create(count) if is_queue and count else None
        self._free = list(range(count if self.memory else 0))
        self._resident = [0] * len(self._free)
        self._shrinkable: dict[int, int] = {}
        """How much is in use of each slot that has pages to spare."""
        self._max_bytes = config.max_bytes
        self._used_bytes = self._resident_bytes = self._resident_after_release = 0
        self._quarantined: dict[str, list[int]] = {}
        """The slots that each writer was granted on a stream that has ended, by its id."""

    def sharing_info(self, max_steps: int | None) -> pb.Sharing | None:
        """For payloads so small that the table is full of steps or items before it is of bytes.

        Compressing those would make room for nothing more.
        """
        if not self.memory or not self._free or not (self._max_items or max_steps):
            return None
        return pb.Sharing(
            memory=self.memory.address,
            bytes_for_an_item=self._bound // self._max_items if self._max_items else 0,
            bytes_for_a_step=self._bound // max_steps if max_steps else 0,
            stamps_granted_slots=True,
        )

    def assign(self, item: Item) -> None:
        """Leaves it with no slot if there is no room. It then comes in the stream."""
        size = footprint(item.size)
        fits = SMALLEST_SHARED <= item.size <= LARGEST_SHARED
        if not (self.memory and self._free and fits and self._used_bytes + size <= self._bound):
            return
        slot = item.slot = self._free.pop()  # the one most likely to be in a cache
        self._used_bytes += size
        if size < self._resident[slot]:
            self._shrinkable[slot] = size
        else:
            self._shrinkable.pop(slot, None)
            self._resize(slot, size)
        self._shrink_to(self._bound)
        self.memory.stamp(slot)

    def make_room_for(self, table_bytes: int) -> None:
        """Gives idle pages back until they fit the budget beside all that the table holds."""
        if self._shrinkable:
            self._shrink_to(self._max_bytes - table_bytes + self._used_bytes)

    def _shrink_to(self, limit: int) -> None:
        while self._resident_bytes > limit and self._shrinkable:
            oldest = next(iter(self._shrinkable))
            self._resize(oldest, self._shrinkable.pop(oldest))

    def _resize(self, slot: int, size: int) -> None:
        assert self.memory
        if size < self._resident[slot]:
            self.memory.shrink(slot, size)
        self._resident_bytes += size - self._resident[slot]
        self._resident[slot] = size

    def commit(self, item: Item) -> None:
        assert self.memory
        self.memory.stamp(item.slot, item.key)
        item.chunks = (self.memory.view(item.slot, item.size),)

    def free(self, item: Item) -> None:
        assert self.memory
        self.memory.stamp(item.slot)  # for a reader that was given up, and is still copying
        self._free.append(item.slot)
        self._shrinkable[item.slot] = 0
        self._used_bytes -= footprint(item.size)
        item.slot = NO_SLOT

    def quarantine(self, item: Item, writer_id: str) -> None:
        """Keeps the slot from others, since its writer may only be paused, and write there yet."""
        self._shrinkable.pop(item.slot, None)
        self._resize(item.slot, 0)
        self._quarantined.setdefault(writer_id, []).append(item.slot)
        self._used_bytes -= footprint(item.size)
        item.slot = NO_SLOT

    def reclaim_from(self, writer_id: str) -> None:
        """Frees a writer's retired slots. By sending data on a new stream, it has left them."""
        self._free[:0] = self._quarantined.pop(writer_id, [])

    def release_stray_pages(self) -> None:
        """Gives back the pages that a client has touched after the server gave it up."""
        if not self.memory:
            return
        resident = self.memory.resident_bytes()
        if resident > self._resident_bytes and resident != self._resident_after_release:
            for slot, size in enumerate(self._resident):
                self.memory.shrink(slot, size)
            self._resident_after_release = self.memory.resident_bytes()
