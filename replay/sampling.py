"""A table's samplers and eviction policies, and its limiter on samples per insert."""

import heapq
import random
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ..core.errors import RefusedError
from .config import OnFull, TableConfig
from .ledger import Item

_Entry = tuple[float, int]


class Index:
    """An ordering of a table's queued items, which the table keeps up to date."""

    def add(self, item: Item) -> None:
        raise NotImplementedError

    def remove(self, item: Item) -> None:
        raise NotImplementedError

    def reprioritize(self, item: Item) -> None:
        """Notes a new priority. Only an index that orders by priority has anything to do."""


class Sampler(Index):
    def draw(self) -> tuple[int, float]:
        """Returns a key and the probability of drawing it. The table must not be empty."""
        raise NotImplementedError


class Evictor(Index):
    def victim(self) -> int:
        """Returns the key to evict next. The table must not be empty."""
        raise NotImplementedError

    def outranks(self, victim: Item, new_item: Item) -> bool:
        """Returns true if `victim` should stay, and the new item be dropped instead."""
        return False


class Ranking:
    """A priority queue of keys with lazy removal. `first` has the lowest (rank, key)."""

    def __init__(self) -> None:
        self._current: dict[int, _Entry] = {}
        self._sorted: deque[_Entry] = deque()
        self._heap: list[_Entry] = []

    def __len__(self) -> int:
        return len(self._current)

    def put(self, key: int, rank: float) -> None:
        entry = self._current[key] = (rank, key)
        if not self._sorted or entry >= self._sorted[-1]:
            self._sorted.append(entry)
        elif entry <= self._sorted[0]:
            self._sorted.appendleft(entry)
        else:
            heapq.heappush(self._heap, entry)
        self._compact()

    def remove(self, key: int) -> None:
        entry = self._current.pop(key)
        if self._sorted and self._sorted[0] is entry:
            self._sorted.popleft()
        else:
            self._compact()

    def first(self) -> int:
        current = self._current
        run = self._sorted
        heap = self._heap
        while run and current.get(run[0][1]) is not run[0]:
            run.popleft()
        while heap and current.get(heap[0][1]) is not heap[0]:
            heapq.heappop(heap)
        return (heap if not run or (heap and heap[0] < run[0]) else run)[0][1]

    def _compact(self) -> None:
        """Removes outdated entries once they are a third of all entries."""
        current = self._current
        if len(self._sorted) + len(self._heap) > 1.5 * len(current) + 8:
            self._sorted = deque(e for e in self._sorted if current.get(e[1]) is e)
            self._heap = [e for e in self._heap if current.get(e[1]) is e]
            heapq.heapify(self._heap)


class Ordered(Sampler, Evictor):
    """An index that yields the item of lowest rank, and the oldest among equals."""

    def __init__(self, rank: Callable[[Item], float] = lambda _: 0) -> None:
        self._rank = rank
        self._ranking = Ranking()
        self.first = self._ranking.first

    def add(self, item: Item) -> None:
        self._ranking.put(item.key, self._rank(item))

    def remove(self, item: Item) -> None:
        self._ranking.remove(item.key)

    def draw(self) -> tuple[int, float]:
        return self.first(), 1.0

    def victim(self) -> int:
        return self.first()


class _Uniform(Sampler):
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._keys: list[int] = []
        self._slots: dict[int, int] = {}

    def add(self, item: Item) -> None:
        self._slots[item.key] = len(self._keys)
        self._keys.append(item.key)

    def remove(self, item: Item) -> None:
        slot = self._slots.pop(item.key)
        last = self._keys.pop()
        if last != item.key:
            self._keys[slot] = last
            self._slots[last] = slot

    def draw(self) -> tuple[int, float]:
        return self._rng.choice(self._keys), 1 / len(self._keys)


class _Prioritized(_Uniform):
    """Draws in proportion to priority ** exponent (Schaul et al., 2015), from a sum tree.

    Level 0 holds the weights, and each level above holds the sums of pairs below it. Sums are
    recomputed and never adjusted, so rounding errors do not build up.
    """

    def __init__(self, rng: random.Random, exponent: float) -> None:
        super().__init__(rng)
        self._exponent = exponent
        self._levels = [array("d", [0.0])]

    def add(self, item: Item) -> None:
        super().add(item)
        if len(self._keys) > len(self._levels[0]):
            total = self._levels[-1][0]
            for level in self._levels:
                level.frombytes(bytes(len(level) * level.itemsize))
            self._levels.append(array("d", [total]))
        self.reprioritize(item)

    def remove(self, item: Item) -> None:
        last = len(self._keys) - 1
        self._set(self._slots[item.key], self._levels[0][last])
        self._set(last, 0.0)
        super().remove(item)

    def reprioritize(self, item: Item) -> None:
        self._set(self._slots[item.key], item.priority**self._exponent)

    def _set(self, slot: int, weight: float) -> None:
        for level in self._levels[:-1]:
            level[slot] = weight
            weight += level[slot ^ 1]
            slot >>= 1
        self._levels[-1][0] = weight

    def draw(self) -> tuple[int, float]:
        total = self._levels[-1][0]
        if total == 0:
            return super().draw()
        target = self._rng.random() * total
        slot = 0
        for level in self._levels[-2::-1]:
            slot *= 2
            if target >= level[slot] and level[slot + 1] > 0:
                target -= level[slot]
                slot += 1
        return self._keys[slot], self._levels[0][slot] / total


def make_sampler(config: TableConfig, rng: random.Random) -> Sampler:
    match config.sampler:
        case "fifo":
            return Ordered()
        case "lifo":
            return Ordered(lambda item: -item.key)
        case "uniform":
            return _Uniform(rng)
        case "prioritized":
            return _Prioritized(rng, config.priority_exponent)


class _LowestPriority(Ordered):
    def __init__(self) -> None:
        super().__init__(lambda item: item.priority)

    def reprioritize(self, item: Item) -> None:
        self.add(item)

    def outranks(self, victim: Item, new_item: Item) -> bool:
        return new_item.priority < victim.priority


@dataclass(slots=True)
class _Share:
    keys: Ranking = field(default_factory=Ranking)
    bytes: int = 0


class _FairShare(Evictor):
    """Evicts the oldest item of the producer that has the most bytes queued."""

    def __init__(self, overhead: int) -> None:
        self._overhead = overhead
        self._shares: dict[int, _Share] = {}
        self._largest = Ranking()

    def add(self, item: Item) -> None:
        owner = id(item.author.producer)
        if owner not in self._shares:
            self._shares[owner] = _Share()
        share = self._shares[owner]
        share.keys.put(item.key, 0)
        share.bytes += item.size + self._overhead
        self._largest.put(owner, -share.bytes)

    def remove(self, item: Item) -> None:
        owner = id(item.author.producer)
        share = self._shares[owner]
        share.keys.remove(item.key)
        share.bytes -= item.size + self._overhead
        if share.keys:
            self._largest.put(owner, -share.bytes)
        else:
            del self._shares[owner]
            self._largest.remove(owner)

    def victim(self) -> int:
        return self._shares[self._largest.first()].keys.first()


def make_evictor(policy: OnFull, overhead: int) -> Evictor | None:
    match policy:
        case "drop-oldest":
            return Ordered()
        case "drop-lowest-priority":
            return _LowestPriority()
        case "fair-share":
            return _FairShare(overhead)
        case "block" | "drop-newest":
            return None


class RatioLimiter:
    """Allows `samples_per_insert` samples for each insert after the first `min_size`."""

    def __init__(self, config: TableConfig) -> None:
        self._ratio = config.samples_per_insert
        self._tolerance = config.ratio_tolerance
        self._free_inserts = config.min_size
        self.inserts = 0
        self.samples = 0

    def _owed(self, ratio: float, more_inserts: int = 0) -> float:
        return (self.inserts + more_inserts - self._free_inserts) * ratio - self.samples

    def may_insert(self, count: int) -> bool:
        return not self._ratio or self._owed(self._ratio, count) <= self._tolerance

    def may_sample(self, count: int) -> bool:
        return not self._ratio or self._owed(self._ratio) - count >= -self._tolerance

    def check_batch(self, batch_size: int) -> None:
        if self._ratio and 2 * self._tolerance < batch_size + self._ratio:
            raise RefusedError(
                f"Batches of {batch_size} would leave readers and writers waiting for each other. "
                f"Raise the table's ratio_tolerance to {(batch_size + self._ratio) / 2:g} or more."
            )
