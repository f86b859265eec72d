"""Samplers choose which queued item a reader gets next."""

import random
from array import array

from .config import TableConfig
from .item import Item
from .ranking import Index, Ordered


class Sampler(Index):
    def draw(self) -> tuple[int, float]:
        """A key, and the probability with which it was chosen. The table is not empty."""
        raise NotImplementedError


class InOrder(Ordered, Sampler):
    def draw(self) -> tuple[int, float]:
        return self.first(), 1.0


class Uniform(Sampler):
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


class Prioritized(Uniform):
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
            return InOrder(lambda _: 0)
        case "lifo":
            return InOrder(lambda item: -item.key)
        case "uniform":
            return Uniform(rng)
        case "prioritized":
            return Prioritized(rng, config.priority_exponent)
