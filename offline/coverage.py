"""Splits and shuffles a dataset's episodes, and tracks which a run has trained on."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..agents.fields import Piece
from ..agents.spec import DatasetSpec


def split(size: DatasetSpec) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the training and held-out episodes. No seed changes them, so runs are comparable."""
    shuffled = np.random.RandomState(0).permutation(size.episodes)
    return shuffled[size.held_out :], shuffled[: size.held_out]


@functools.lru_cache(maxsize=2)
def _shuffled(size: DatasetSpec, seed: int, epoch: int) -> NDArray[np.int64]:
    # RandomState's streams never change, so a checkpoint means the same under any NumPy.
    bits = np.random.MT19937(np.random.SeedSequence([seed, epoch]))
    return np.random.RandomState(bits).permutation(split(size)[0])


def episode_of(order: int, size: DatasetSpec, seed: int) -> int:
    """Returns the episode at position `order` in the sequence of all shuffled epochs."""
    epoch, place = divmod(order, size.episodes - size.held_out)
    return int(_shuffled(size, seed, epoch)[place])


@dataclass
class Coverage:
    """Coverage records which pieces have been trained on.

    Its size grows with the number of episodes in flight through the table, not with the dataset.
    """

    reached: int = 0
    """No piece of this order, or of a later one, has been trained on."""
    partial: dict[int, list[int]] = field(default_factory=dict)
    """Each earlier order that is still incomplete maps to its pieces that were trained on."""

    def are_new(self, pieces: Iterable[Piece]) -> list[bool]:
        """Returns whether each piece is neither trained on yet nor a repeat within `pieces`."""
        verdicts = []
        in_batch = set()
        for order, place, _, _ in pieces:
            is_untrained = order >= self.reached or place not in self.partial.get(order, (place,))
            verdicts.append(is_untrained and (order, place) not in in_batch)
            in_batch.add((order, place))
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
        """Yields the incomplete orders below `orders`. Another thread may call `add` meanwhile."""
        reached = self.reached
        yield from (order for order in list(self.partial) if order < min(reached, orders))
        yield from range(reached, orders)
