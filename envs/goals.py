"""Reads an environment that has goals, in the convention of Gymnasium-Robotics.

Its observation is a Dict with the keys `achieved_goal` and `desired_goal`, and its method
`compute_reward(achieved_goal, desired_goal, info)` scores any pair of those.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Wrapper
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.spaces import ACHIEVED_GOAL, DESIRED_GOAL, Spaces
from .arrays import to_numpy
from .failures import FAILURES, explaining
from .gymnasium_copies import GymnasiumCopies
from .layout import is_channels_first, leaves
from .rows import Step
from .vector import VectorEnvs

_PROBING_STEPS = 16
_TRIAL_PAIRS = 8
_TOLERANCE = 1e-3
"""Rewards may differ by this much, since stored goals are rounded to float32."""


def has_goals(env: Any, spaces: Spaces) -> bool:
    achieved, desired = map(spaces.observations.get, (ACHIEVED_GOAL, DESIRED_GOAL))
    return bool(achieved and achieved == desired and _find_method(env, "compute_reward"))


def _find_method(env: Any, name: str) -> Callable[..., Any] | None:
    """Returns the outermost wrapper's method of that name, or the environment's."""
    if isinstance(env, SyncVectorEnv):
        return _find_method(env.envs[0], name)
    if callable(method := getattr(env, name, None)):
        return method  # type: ignore[no-any-return]
    return _find_method(env.env, name) if isinstance(env, Wrapper | VectorWrapper) else None


class GoalFunctions:
    """This class calls an environment's own functions on (N, ...) goals, as they are stored."""

    def __init__(self, env: Any, spaces: Spaces) -> None:
        assert spaces.observation_layout
        found = leaves(spaces.observation_layout, "observation")
        self._layout = next(leaf.layout for leaf in found if leaf.name == ACHIEVED_GOAL)
        self._part = spaces.observations[ACHIEVED_GOAL]
        names = ("compute_reward", "compute_terminated")
        self._methods = {name: method for name in names if (method := _find_method(env, name))}
        self._takes_batches: dict[str, bool] = {}

    def rewards(self, achieved: Array, desired: Array) -> Array:
        return self._call("compute_reward", achieved, desired).astype(np.float32)

    def terminations(self, achieved: Array, desired: Array) -> Array | None:
        """Returns whether each pair ends an episode, or None if the environment does not say."""
        if "compute_terminated" not in self._methods:
            return None
        try:
            return self._call("compute_terminated", achieved, desired).astype(np.bool_)
        except ConfigError as error:  # `GoalEnv` declares the method, and need not implement it
            if not isinstance(error.__cause__, NotImplementedError):
                raise
        del self._methods["compute_terminated"]
        return None

    def _call(self, name: str, achieved: Array, desired: Array) -> Array:
        method = self._methods[name]
        achieved, desired = self._as_given(achieved), self._as_given(desired)
        with explaining(f"For hindsight replay, calling {name} with an empty info"):
            if name not in self._takes_batches and len(achieved) > _TRIAL_PAIRS:
                self._takes_batches[name] = _takes_batches(method, achieved, desired)
            call = _call_at_once if self._takes_batches.get(name) else _call_for_each
            return call(method, achieved, desired)

    def _as_given(self, goals: Array) -> Array:
        """Returns stored goals in the shape, dtype and range of the environment's own space."""
        layout, part = self._layout, self._part
        if part.kind == "categories":
            goals = goals + np.array(layout.starts)
        elif part.kind == "grid" and part.span:
            goals = goals.astype(np.int64) + int(part.span[0])
        if part.kind in ("image", "grid") and is_channels_first(layout.shape, part.kind):
            goals = goals.transpose(0, 3, 1, 2)
        return goals.reshape(len(goals), *layout.shape).astype(layout.dtype)


def _call_at_once(method: Callable[..., Any], achieved: Array, desired: Array) -> Array:
    infos = np.full(len(achieved), {}, object)  # as Stable-Baselines3 passes them
    return to_numpy(method(achieved, desired, infos)).reshape(len(achieved))


def _call_for_each(method: Callable[..., Any], achieved: Array, desired: Array) -> Array:
    results = [method(*pair, {}) for pair in zip(achieved, desired, strict=True)]
    return np.array(results).reshape(len(achieved))


def _takes_batches(method: Callable[..., Any], achieved: Array, desired: Array) -> bool:
    """Returns whether one call for some pairs gives what a call for each does."""
    achieved, desired = achieved[:_TRIAL_PAIRS], desired[:_TRIAL_PAIRS].copy()
    desired[::2] = achieved[::2]  # a sparse reward would otherwise be the same for all
    try:
        at_once = _call_at_once(method, achieved, desired)
    except FAILURES:
        return False
    try:
        return np.allclose(at_once, _call_for_each(method, achieved, desired))
    except FAILURES:  # a batched simulator's function may take nothing else
        return True


def find_goal_problem(envs: GymnasiumCopies | VectorEnvs) -> str:
    """Plays random steps, and says why `compute_reward` does not give their rewards, if so."""
    random = np.random.default_rng(0)
    achieved, desired, rewards = [], [], []
    step = envs.receive()
    for _ in range(_PROBING_STEPS):
        goals = _by_row(step, DESIRED_GOAL)
        envs.send_random_actions(step, random)
        step = envs.receive()
        outcomes = step.rows[""].outcomes
        after = _by_row(step, ACHIEVED_GOAL)
        for row in outcomes.ended_ids.tolist():
            last = outcomes.last_observations.get(row)
            after[row] = last and last[ACHIEVED_GOAL].copy()
        for row, reward in zip(outcomes.ids.tolist(), outcomes.rewards, strict=True):
            if after[row] is not None:
                achieved.append(after[row])
                desired.append(goals[row])
                rewards.append(reward)
    if not rewards:
        return "its episodes have no last observation"
    try:
        functions = GoalFunctions(envs.wrapped.env, envs.spaces)
        computed = functions.rewards(np.stack(achieved), np.stack(desired))
    except ConfigError as error:
        return f"compute_reward failed with an empty info ({error.__cause__!r})"
    for given, expected in zip(rewards, computed, strict=True):
        if not np.isclose(given, expected, _TOLERANCE, _TOLERANCE):
            return f"a step had a reward of {given:g}, for which compute_reward gives {expected:g}"
    return ""


def _by_row(step: Step, name: str) -> dict[int, Any]:
    rows = step.rows[""]
    return dict(zip(rows.ids.tolist(), rows.observations[name].copy(), strict=True))
