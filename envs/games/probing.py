"""Plays a game at random for a moment, to find what its spaces do not tell."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from ...core.errors import HeadraceError
from ...core.spaces import EnvConfig, Spaces
from .chance import random_actions
from .rounds import Result
from .vector import Games

_MOST_MOVES = 3000
_ENOUGH_DECIDED = 3


def find_game_spaces(config: EnvConfig) -> Spaces:
    """Finds which agents have a mask in `info`, a time limit, and whether gains are losses."""
    random = np.random.default_rng(0)
    results: list[Result] = []
    moves = 0
    time_limit = None
    with contextlib.closing(Games(config, None, count=1, seed=0)) as games:
        now = games.reset()
        # Training has the words for a game that keeps failing.
        with contextlib.suppress(HeadraceError):
            while moves < _MOST_MOVES and len(_decided(results)) < _ENOUGH_DECIDED:
                now = games.step((a, random_actions(games.spaces, a, random)) for a in now.asked)
                results += now.results
                if now.results and any(outcome.final for outcome in now.outcomes):
                    time_limit = now.results[0].length
                moves += max(1, now.size)
        spaces = games.describe_again()
        # Random moves seldom decide a game such as chess.
        is_duel = games.is_turn_based and len(spaces.agents) == 2
    decided = _decided(results)
    is_competitive = all(map(_sums_to_zero, decided)) if decided else is_duel
    return spaces.model_copy(update={"is_competitive": is_competitive, "time_limit": time_limit})


def _decided(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if any(result.returns.values())]


def _sums_to_zero(result: Result) -> bool:
    returns = result.returns.values()
    return abs(math.fsum(returns)) <= 1e-6 * max(map(abs, returns))
