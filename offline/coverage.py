"""Which episodes a run trains on, in what order, and which of their pieces it has had."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..agents.fields import Piece
from ..agents.spec import DatasetSpec


def split(size: DatasetSpec) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Training and held-out episodes. The same with any seed, so that runs can be compared."""
    shuffled = np.random.RandomState(0).permutation(size.episodes)
    return shuffled[size.held_out :], shuffled[: size.held_out]


@functools.lru_cache(maxsize=2)
def _shuffled(size: DatasetSpec, seed: int, epoch: int) -> NDArray[np.int64]:
    # RandomState's streams never change, so a checkpoint means the same under any NumPy.
    bits = np.random.MT19937(np.random.SeedSequence([seed, epoch]))
    return np.random.RandomState(bits).permutation(split(size)[0])


def episode_of(order: int, size: DatasetSpec, seed: int) -> int:
    epoch, place = divmod(order, size.episodes - size.held_out)
    return int(_shuffled(size, seed, epoch)[place])


@dataclass
class Coverage:
    """Which pieces have been trained on.

    Its size follows what is on its way through the table, and not the dataset.
    """

    reached: int = 0
    """No piece of this order, or of a later one, has been trained on."""
    partial: dict[int, list[int]] = field(default_factory=dict)
    """The earlier orders that are not whole yet, with the pieces that they have."""

    def are_new(self, pieces: Iterable[Piece]) -> list[bool]:
        verdicts = []
        here = set()
        for order, place, _, _ in pieces:
            is_open = order >= self.reached or place not in self.partial.get(order, (place,))
            verdicts.append(is_open and (order, place) not in here)
            here.add((order, place))
        return verdicts

    def add(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            for order in range(self.reached, piece.order + 1):
                self.partial[order] = []
            self.reached = max(self.reached, piece.order + 1)
            if (places := self.partial.get(piece.order)) is not None:
                places.append(piece.place)
                if len(places) >= piece.pieces or not piece.steps:
                    del self.partial[piece.order]

    def missing(self, orders: int) -> Iterator[int]:
        """Of the first `orders`. Another thread may be adding meanwhile."""
        reached = self.reached
        yield from (order for order in list(self.partial) if order < min(reached, orders))
        yield from range(reached, orders)
