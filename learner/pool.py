"""The pool of past policies that self-play trains against, and the learner's Elo rating.

A game's score is 1 for a win, 0.5 for a draw and 0 for a loss. This module does not import torch.
"""

import random
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

_RATED_GAMES = 400
_ELO_SCALE = 400
"""A player who is this many points ahead is expected to score ten times its opponent's score."""
_MAX_RATING_GAP = 4 * _ELO_SCALE
_SCORE_SMOOTHING = 1 / 50
_MIN_SAMPLING_WEIGHT = 0.02
"""Beaten opponents are still sampled at times, or the return of an old weakness would go unseen."""


@dataclass
class Opponent:
    rating: float
    """The rating that the learner had when this copy joined the pool. It never changes."""
    weights: Any
    score: float = 0.5
    """The moving average of the learner's score against this opponent."""


class Pool:
    def __init__(self, size: int) -> None:
        self.members: dict[int, Opponent] = {}
        """The opponents, oldest first, keyed by the update at which each was copied."""
        self.rating = 0.0
        self._size = size
        self._games: deque[tuple[float, float]] = deque(maxlen=_RATED_GAMES)
        """Each recent game, as the opponent's rating and the learner's score."""

    def add(self, number: int, weights: Any) -> None:
        """Adds an opponent. A full pool first drops the one that the learner beats most easily.

        The first opponent is never dropped, because it anchors the ratings.
        """
        while len(self.members) >= self._size:
            del self.members[max(list(self.members)[1:], key=lambda key: self.members[key].score)]
        self.members[number] = Opponent(self.rating, weights)

    def draw(self, generator: random.Random) -> int:
        """Samples an opponent's number, and prefers those that the learner scores worst against.

        This is prioritized fictitious self-play (Vinyals et al., 2019).
        """
        weights = [
            (1 - member.score) ** 2 + _MIN_SAMPLING_WEIGHT for member in self.members.values()
        ]
        return generator.choices(list(self.members), weights)[0]

    def note(self, games: list[tuple[int, float]]) -> None:
        """Records games, each as the opponent's number and the learner's score."""
        for number, score in games:
            if member := self.members.get(number):
                member.score += _SCORE_SMOOTHING * (score - member.score)
                self._games.append((member.rating, score))
        if games and self._games:
            self.rating = performance_rating(list(self._games))

    def state(self) -> dict[str, Any]:
        members = {number: vars(member) for number, member in self.members.items()}
        return {"members": members, "games": list(self._games), "rating": self.rating}

    def load(self, state: dict[str, Any]) -> None:
        self.members = {number: Opponent(**values) for number, values in state["members"].items()}
        self._games.extend(state["games"])
        self.rating = state["rating"]


def performance_rating(games: list[tuple[float, float]]) -> float:
    """Returns the Elo rating whose expected total score in `games` equals the actual one.

    Each game is the opponent's rating and the score. One extra draw is counted, so that the rating
    stays finite when every game was won.
    """
    games = [*games, (games[-1][0], 0.5)]
    opponents = Counter(rating for rating, _ in games)
    total_score = sum(score for _, score in games)
    low = min(opponents) - _MAX_RATING_GAP
    high = max(opponents) + _MAX_RATING_GAP
    while high - low > 0.1:
        middle = (low + high) / 2
        expected = sum(
            n / (1 + 10 ** ((other - middle) / _ELO_SCALE)) for other, n in opponents.items()
        )
        low, high = (middle, high) if expected < total_score else (low, middle)
    return (low + high) / 2
