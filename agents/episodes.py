"""How the figures of episodes that ended travel from an actor to the learner."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..core.codec import Array

_MOST_EPISODES = 100
"""Of one message. The learner's means cover no more."""

OPPONENT = "opponent"
POOL_SCORE = "pool_score"
"""The figures of a game against the pool: the member's number, and 1, 0.5 or 0 for the learner."""

Figures = Mapping[str, float]


class EndedEpisode(NamedTuple):
    stage: int
    total: float
    """Its return."""
    figures: Figures = {}
    """`episode_length`, and `info/NAME`."""


def pack_figures(episodes: Sequence[Figures]) -> Array:
    """A line of JSON for each, with the newline first so that it can follow the actor's name."""
    text = "".join(f"\n{json.dumps(figures)}" for figures in episodes[-_MOST_EPISODES:])
    return np.frombuffer(text.encode(), np.uint8)


def unpack_episodes(stage: int, returns: Array, packed: Array) -> list[EndedEpisode]:
    """The figures are those of the last of `returns`."""
    figures = [json.loads(line) for line in packed.tobytes().split(b"\n")[1:]]
    figures = [{}] * (len(returns) - len(figures)) + figures
    return [EndedEpisode(stage, *pair) for pair in zip(returns.tolist(), figures, strict=False)]
