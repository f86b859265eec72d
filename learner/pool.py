"""The past versions that self-play plays against, and the rating. It does not import torch."""

import random
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

RATED_GAMES = 400
_SCALE = 400
"""Elo's: so many points ahead, a player scores ten times as much as its opponent."""
_FURTHEST = 4 * _SCALE
_SCORE_STEP = 1 / 50
_LEAST_WEIGHT = 0.02
"""Without it, nothing would show that an old weakness has come back."""


@dataclass
class Member:
    rating: float
    """The learner's, when it joined. It never changes."""
    weights: Any
    score: float = 0.5
    """The learner's recent mean against it."""


class Pool:
    def __init__(self, size: int) -> None:
        self.members: dict[int, Member] = {}
        """Oldest first, by the number of updates that each had had."""
        self.rating = 0.0
        self._size = size
        self._games: deque[tuple[float, float]] = deque(maxlen=RATED_GAMES)
        """The opponent's rating, and the learner's score."""

    def add(self, number: int, weights: Any) -> None:
        """The easiest makes room, but never the first, by which the ratings are anchored."""
        while len(self.members) >= self._size:
            del self.members[max(list(self.members)[1:], key=lambda key: self.members[key].score)]
        self.members[number] = Member(self.rating, weights)

    def draw(self, generator: random.Random) -> int:
        """Prioritized fictitious self-play (Vinyals et al., 2019): the harder, the likelier."""
        weights = [(1 - member.score) ** 2 + _LEAST_WEIGHT for member in self.members.values()]
        return generator.choices(list(self.members), weights)[0]

    def note(self, games: list[tuple[int, float]]) -> None:
        """Takes each game's opponent and score."""
        for number, score in games:
            if member := self.members.get(number):
                member.score += _SCORE_STEP * (score - member.score)
                self._games.append((member.rating, score))
        if games and self._games:
            self.rating = performance_rating(list(self._games))

    def state(self) -> dict[str, Any]:
        members = {number: vars(member) for number, member in self.members.items()}
        return {"members": members, "games": list(self._games), "rating": self.rating}

    def load(self, state: dict[str, Any]) -> None:
        self.members = {number: Member(**values) for number, values in state["members"].items()}
        self._games.extend(state["games"])
        self.rating = state["rating"]


def performance_rating(games: list[tuple[float, float]]) -> float:
    """The Elo rating at which the expected score of these games is the one that was made.

    One more game counts as a draw, so that it stays finite when all were won.
    """
    games = [*games, (games[-1][0], 0.5)]
    opponents = Counter(rating for rating, _ in games)
    made = sum(score for _, score in games)
    low = min(opponents) - _FURTHEST
    high = max(opponents) + _FURTHEST
    while high - low > 0.1:
        middle = (low + high) / 2
        expected = sum(
            n / (1 + 10 ** ((other - middle) / _SCALE)) for other, n in opponents.items()
        )
        low, high = (middle, high) if expected < made else (low, middle)
    return (low + high) / 2
