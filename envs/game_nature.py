"""Tells from the rewards of random play whether a game's agents are rivals, and finds its teams."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..core.codec import Array
from ..core.spaces import Nature

Rewards = Sequence[Mapping[str, float]]
Teams = tuple[tuple[str, ...], ...]

_ENOUGH_SAMPLES = 8
_TEAM_CORRELATION = 0.8
_OPPOSED_CORRELATION = -0.25
_CONSTANT_SHARE = 0.01
"""A sum counts as constant if its variance is at most this share of that of its terms."""


def find_nature(agents: Sequence[str], steps: Rewards, games: Rewards) -> tuple[Nature, Teams]:
    """Returns a game's nature and, if it is competitive, its teams.

    Args:
        agents: all possible agents.
        steps: the rewards of each step.
        games: the returns of each whole game.
    """
    by_step, by_game = (
        np.nan_to_num([[row.get(agent, 0.0) for agent in agents] for row in rows]).reshape(
            -1, len(agents)
        )
        for rows in (steps, games)
    )
    if not by_step.any():
        return "unknown", ()
    if (by_step == by_step[:, :1]).all():
        return "cooperative", ()
    decided = by_game[by_game.any(1)]
    teams = _find_teams(decided if len(decided) >= 2 * _ENOUGH_SAMPLES else by_step)
    # A duel may pay nothing for a draw. But agents that each succeed rarely look like that too.
    is_paid_only_at_end = by_step.any(1).sum() == len(decided)
    has_draws = is_paid_only_at_end and len(decided) >= max(2 * _ENOUGH_SAMPLES, len(games) / 2)
    # Teams of unequal size may each pay their members in full, so both sums are tried.
    for members in ([[index] for index in range(len(agents))], teams):
        per_step, per_game = (
            np.stack([rewards[:, own].mean(1) for own in members], 1)
            for rewards in (by_step, decided if has_draws else by_game)
        )
        if len(teams) > 1 and any(map(_has_constant_sum, (per_step, per_game))):
            return "competitive", tuple(tuple(agents[i] for i in own) for own in teams)
    # Dense rewards drift together by chance, which their changes do not.
    changes = np.diff(by_step, axis=0)
    is_mixed = len(changes) > 100 and _correlations(changes).min() < _OPPOSED_CORRELATION
    return "mixed" if is_mixed else "cooperative", ()


def _has_constant_sum(rewards: Array) -> bool:
    """Returns whether one column's gains are the others' losses. Each row is a step or a game."""
    if not rewards.any():
        return False
    sums = rewards.sum(1)
    if np.abs(sums).max() <= 1e-6 * np.abs(rewards).max():
        return True
    spread = rewards.var(0).sum()
    is_clear = len(rewards) >= _ENOUGH_SAMPLES and spread > 1e-9 * np.square(rewards).max()
    return bool(is_clear and sums.var() <= _CONSTANT_SHARE * spread)


def _correlations(rewards: Array) -> Array:
    """Returns the correlations between columns, with 0 for a column that is constant."""
    centred = rewards - rewards.mean(0)
    unit = centred / np.linalg.norm(centred, axis=0).clip(min=1e-12)
    return np.asarray(unit.T @ unit)


def _find_teams(rewards: Array) -> list[list[int]]:
    """Groups the columns whose rewards are equal, or rise and fall together."""
    correlations = _correlations(rewards)
    teams = []
    is_free = np.ones(rewards.shape[1], np.bool_)
    while is_free.any():
        first = int(is_free.argmax())
        is_equal = (rewards == rewards[:, first, None]).all(0)
        members = np.flatnonzero(is_free & (is_equal | (correlations[first] > _TEAM_CORRELATION)))
        is_free[members] = False
        teams.append(members.tolist())
    return teams
