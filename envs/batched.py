"""The base of all environments that step their copies in one call, and Atari's rules for them."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..core.codec import Array
from ..core.spaces import Spaces
from .arrays import to_numpy
from .conversion import Conversion, Numbers, image_of
from .failures import Watchdog
from .rows import (
    NO_OUTCOMES,
    Arrays,
    Environments,
    Episode,
    Outcomes,
    ReturnCounter,
    Rows,
    Step,
    select,
)


class BatchedStep(NamedTuple):
    observations: Arrays
    outcomes: Outcomes
    infos: dict[int, Numbers]
    """The numbers in the last `info` of each episode that ended, by copy."""
    lives: Any = None
    unwrapped_totals: Mapping[int, float | None] = {}
    has_won: Any = None
    """In Procgen, this flag is true for each copy that has just completed a level."""


class Rules(Protocol):
    """Rules correct the outcomes that a simulator reports."""

    def apply(self, step: BatchedStep) -> Outcomes: ...


class AtariRules:
    """Applies Atari's `episodic_life` and reward clipping to whole games with raw scores.

    ALE's own option restarts the game at each lost life, and so does a reset in EnvPool.
    """

    def __init__(self, episodic_life: bool, clips_rewards: bool) -> None:
        self._episodic_life = episodic_life
        self._clips_rewards = clips_rewards
        self._lives: Array | int = 0

    def apply(self, step: BatchedStep) -> Outcomes:
        outcomes = step.outcomes
        if self._clips_rewards:
            clipped = np.clip(outcomes.rewards, -1, 1)
            outcomes = outcomes._replace(rewards=clipped, scores=outcomes.rewards)
        if not self._episodic_life:
            return outcomes
        # Some games go on for a few frames after their last life.
        is_lost = (step.lives < self._lives) & (step.lives > 0) & ~outcomes.ended
        self._lives = np.where(outcomes.ended, 0, step.lives)
        return outcomes._replace(
            terminated=outcomes.terminated | is_lost,
            plays_on=is_lost,
            last_observations={
                **outcomes.last_observations,
                **copy_rows(step.observations, is_lost),
            },
        )


class BatchedEnvs(Environments):
    """A simulator that steps all its copies at once. A subclass speaks its interface.

    One of its copies cannot be rebuilt alone, so an error is raised, and a hang ends the process.
    """

    def __init__(
        self,
        env: Any,
        spaces: Spaces,
        count: int,
        seed: int,
        watchdog: Watchdog,
        rules: Rules | None = None,
    ) -> None:
        self.spaces = spaces
        self.copies = count
        self._env = env
        self._ids = np.arange(count)
        self._seed = seed
        self._watchdog = watchdog
        self._rules = rules
        self._convert = Conversion(spaces)
        self._returns = ReturnCounter(count)
        self._actions: Any = None

    def restart(self, seed: int) -> None:
        """Drops the episodes that are going on, and has the next step begin new ones."""
        self._seed = seed
        self._actions = None
        self._returns = ReturnCounter(self.copies)

    def send(self, policy: str, ids: Array, actions: Arrays) -> None:
        self._actions = self._convert.batched_actions(actions)

    def receive(self) -> Step:
        with self._watchdog.uninterrupted():
            if self._actions is None:
                self._observations = self._reset()
                return Step({"": Rows(self._ids, self._observations, NO_OUTCOMES)})
            step = self._step(self._actions)
        self._observations = step.observations
        outcomes = self._rules.apply(step) if self._rules else step.outcomes
        rows = Rows(self._ids, step.observations, outcomes)
        return Step({"": rows}, self._returns.add(outcomes, step.infos, (), step.unwrapped_totals))

    def unfinished(self) -> list[Episode]:
        return self._returns.unfinished()

    def render(self) -> Array:
        return image_of(self._observations, self.spaces)

    def close(self) -> None:
        self._env.close()
        self._watchdog.close()

    @abc.abstractmethod
    def _reset(self) -> Arrays: ...

    @abc.abstractmethod
    def _step(self, actions: Any) -> BatchedStep: ...

    def _outcomes(self, rewards: Array, terminated: Array, truncated: Array) -> Outcomes:
        rewards = rewards.astype(np.float32, copy=False)
        return Outcomes(self._ids, rewards, terminated, truncated & ~terminated)


def indices(flags: Array) -> list[int]:
    return list(np.flatnonzero(flags).tolist())


def copy_rows(observations: Arrays, flags: Array) -> dict[int, Arrays]:
    """Returns a copy of each flagged row, by its index."""
    ids = indices(flags)
    flagged = {name: to_numpy(rows[ids]) for name, rows in observations.items()} if ids else {}
    return {row: select(flagged, index) for index, row in enumerate(ids)}
