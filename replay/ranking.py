"""A priority queue with removal, which is O(1) while ranks arrive in order, as most do."""

import heapq
from collections import deque
from collections.abc import Callable

from .item import Item

_Entry = tuple[float, int]


class Ranking:
    """Finds the key with the lowest rank, and the lowest key among equals."""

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
        self._sweep()

    def remove(self, key: int) -> None:
        entry = self._current.pop(key)
        if self._sorted and self._sorted[0] is entry:
            self._sorted.popleft()
        else:
            self._sweep()

    def first(self) -> int:
        current = self._current
        run = self._sorted
        heap = self._heap
        while run and current.get(run[0][1]) is not run[0]:
            run.popleft()
        while heap and current.get(heap[0][1]) is not heap[0]:
            heapq.heappop(heap)
        return (heap if not run or (heap and heap[0] < run[0]) else run)[0][1]

    def _sweep(self) -> None:
        """Removes outdated entries once they are a third of all."""
        current = self._current
        if len(self._sorted) + len(self._heap) > 1.5 * len(current) + 8:
            self._sorted = deque(e for e in self._sorted if current.get(e[1]) is e)
            self._heap = [e for e in self._heap if current.get(e[1]) is e]
            heapq.heapify(self._heap)


class Index:
    """A view of a table's queued items, which the table keeps up to date."""

    def add(self, item: Item) -> None:
        raise NotImplementedError

    def remove(self, item: Item) -> None:
        raise NotImplementedError

    def reprioritize(self, item: Item) -> None:
        """Notes a new priority. Only an index that orders by priority has anything to do."""


class Ordered(Index):
    def __init__(self, rank: Callable[[Item], float]) -> None:
        self._rank = rank
        self._ranking = Ranking()
        self.first = self._ranking.first

    def add(self, item: Item) -> None:
        self._ranking.put(item.key, self._rank(item))

    def remove(self, item: Item) -> None:
        self._ranking.remove(item.key)
