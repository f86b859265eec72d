"""Allocates a table's slots in shared memory, and keeps their pages within a bound."""

from ..core.shared_memory import LARGEST_SHARED, NO_SLOT, SMALLEST_SHARED, SharedMemory, footprint
from ..proto import replay_pb2 as pb
from .config import TableConfig
from .ledger import Item


class Slots:
    """A slot allocator. A freed slot keeps its pages, since allocating them again is slow."""

    def __init__(self, config: TableConfig) -> None:
        self._bound = min(config.max_shared_bytes or 0, config.max_bytes)
        self._max_items = config.max_items
        count = 2 * (self._bound // SMALLEST_SHARED)  # half replace quarantined slots
        # Only blocking queues share. A replay buffer needs compression to hold more steps, and
        # a table that drops would discard most of what a flood of writers copied in.
        is_queue = config.sample_limit == 1 and config.full_policy == "block"
        self.memory = SharedMemory.create(count) if is_queue and count else None
        self._free = list(range(count if self.memory else 0))
        self._resident = [0] * len(self._free)
        self._shrinkable: dict[int, int] = {}
        """The bytes in use of each slot that has pages to spare."""
        self._max_bytes = config.max_bytes
        self._used_bytes = self._resident_bytes = self._resident_after_release = 0
        self._quarantined: dict[str, list[int]] = {}
        """The unused slots that each writer was granted on a stream that has ended, by id."""

    def sharing_info(self, max_steps: int | None) -> pb.Sharing | None:
        """Returns the payload sizes that may come uncompressed through slots, if any.

        At those sizes the table runs out of steps or items before bytes, so compression would not
        let it hold more.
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
        """Gives `item` a slot if there is room. Otherwise its payload comes in the stream."""
        size = footprint(item.size)
        fits = SMALLEST_SHARED <= item.size <= LARGEST_SHARED
        if not (self.memory and self._free and fits and self._used_bytes + size <= self._bound):
            return
        slot = item.slot = self._free.pop()  # the last one freed is likeliest to be in a cache
        self._used_bytes += size
        if size < self._resident[slot]:
            self._shrinkable[slot] = size
        else:
            self._shrinkable.pop(slot, None)
            self._resize(slot, size)
        self._shrink_to(self._bound)
        self.memory.stamp(slot)

    def make_room_for(self, table_bytes: int) -> None:
        """Frees idle pages until they fit in the budget beside the table's `table_bytes`."""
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
        self.memory.stamp(item.slot)  # warns a timed-out reader that is still copying
        self._free.append(item.slot)
        self._shrinkable[item.slot] = 0
        self._used_bytes -= footprint(item.size)
        item.slot = NO_SLOT

    def quarantine(self, item: Item, writer_id: str) -> None:
        """Keeps a cancelled slot from reuse, since a paused writer may still write to it."""
        self._shrinkable.pop(item.slot, None)
        self._resize(item.slot, 0)
        self._quarantined.setdefault(writer_id, []).append(item.slot)
        self._used_bytes -= footprint(item.size)
        item.slot = NO_SLOT

    def reclaim_from(self, writer_id: str) -> None:
        """Frees a writer's quarantined slots, once its data on a new stream shows it is safe."""
        self._free[:0] = self._quarantined.pop(writer_id, [])

    def release_stray_pages(self) -> None:
        """Frees the pages that a client touched after the server had ended its stream."""
        if not self.memory:
            return
        resident = self.memory.resident_bytes()
        if resident > self._resident_bytes and resident != self._resident_after_release:
            for slot, size in enumerate(self._resident):
                self.memory.shrink(slot, size)
            self._resident_after_release = self.memory.resident_bytes()
