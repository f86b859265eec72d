"""Warns of wrappers that learn as they go. What they learn is in no checkpoint."""

import copy
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.utils.env_checker import data_equivalence

from ..core.seeding import seeded
from .gymnasium_env import Env

_STEPS = 3
_ADDED_BY_MAKE = "gymnasium.wrappers.common"


def wrapper_warnings(env: Env) -> Iterator[str]:
    """It plays a few steps, so the environment should be thrown away after it."""
    if isinstance(env, gymnasium.Wrapper):
        yield from wrapper_warnings(env.env)  # first, so that each is probed before it has learnt
        if isinstance(env, gymnasium.wrappers.NormalizeReward):
            yield (
                "NormalizeReward starts afresh in each copy of the environment, and the returns "
                "that are reported are scaled by it. Use algorithm.normalize_rewards in its place."
            )
        elif _has_memory(env):
            yield (
                f"What {type(env).__name__} shows depends on earlier episodes, which no checkpoint "
                "holds. In eval, in each actor and after a resume, the policy will see other "
                "values. To standardise them, use network.normalize_observations in its place."
            )


def _has_memory(wrapper: gymnasium.Wrapper[Any, Any, Any, Any]) -> bool:
    if isinstance(wrapper, gymnasium.wrappers.NormalizeObservation):
        return True
    is_plain = type(wrapper).__module__ == _ADDED_BY_MAKE
    return not (is_plain or _repeats(wrapper)) and _repeats(wrapper.env)


def _repeats(env: Env) -> bool:
    """Whether the same seed gives the same first observation after a few steps."""

    def start() -> Any:
        with seeded(0):
            return copy.deepcopy(env.reset(seed=0)[0])

    first = start()
    env.action_space.seed(0)
    for _ in range(_STEPS):
        if any(env.step(env.action_space.sample())[2:4]):
            break
    return data_equivalence(first, start(), exact=True)
