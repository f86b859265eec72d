"""The settings of training on a dataset, and which of its episodes a run has trained on."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..agents.fields import Piece
from ..agents.spec import DatasetSpec
from ..core.errors import ConfigError
from ..core.settings import Count, Settings, Whole

_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 50


class DatasetConfig(Settings):
    path: str
    """A Minari dataset's folder, or the id of a local one."""
    epochs: Count = 1
    held_out: Whole | None = None
    """Episodes that are never trained on. Unset: 5%, from 1 to 50."""
    evaluate_updates: Count = 200
    """The loss on them is measured this often, and at the end."""

    def held_out_of(self, episodes: int) -> int:
        usual = min(max(1, round(episodes * _HELD_OUT_SHARE)), _MOST_HELD_OUT, episodes - 1)
        count = max(0, usual) if self.held_out is None else self.held_out
        if count >= episodes:
            raise ConfigError(
                f"{self.path} has {episodes:,} episodes, which leaves none to train on. "
                "Lower dataset.held_out, or record more."
            )
        return count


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
