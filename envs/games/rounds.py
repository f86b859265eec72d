"""What a group of games tells of one step.

A seat is one agent of one game, and has the number `game x agents + agent`, with the agents in the
order of `Spaces.agents`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..vector import Array, Arrays


class Asked(NamedTuple):
    """Seats of one policy that must move, with a row for each."""

    policy: str
    seats: Array
    observations: Arrays
    starts: Array
    """Where it is the first move of the agent's episode."""

    def split(self, keys: Array) -> Iterator[tuple[int, "Asked"]]:
        """By the key that each row has."""
        if (keys == keys[0]).all():
            yield int(keys[0]), self
            return
        for key in np.unique(keys).tolist():
            rows = keys == key
            seen = {name: values[rows] for name, values in self.observations.items()}
            yield key, Asked(self.policy, self.seats[rows], seen, self.starts[rows])


class Outcome(NamedTuple):
    """What came of a seat's last move. It is known when its next turn comes, or its end."""

    policy: str
    seat: int
    reward: float
    terminated: bool = False
    final: Arrays | None = None
    """Its last observation, if its episode was truncated."""


class Result(NamedTuple):
    """Of one whole game."""

    game: int
    returns: Mapping[str, float]
    """By agent, for those that took part."""
    length: int
    """The most moves that any agent made."""
    info: Mapping[str, float]
    """The numbers in the agents' last `info`, each as a mean over those that had it."""


@dataclass
class Round:
    """Where a game ended or failed, `outcomes` are of that one, and `asked` of the next."""

    asked: list[Asked] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    failed: list[int] = field(default_factory=list)
    """Games that were rebuilt. Each open move is truncated where it was made, with no reward."""

    @property
    def size(self) -> int:
        return len(self.outcomes)
