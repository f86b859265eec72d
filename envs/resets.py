"""Adapters for vector environments with Gymnasium's `step`, one for each way of resetting."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .conversion import Conversion
from .vector import Array, Step


class SameStepReset:
    """The step that ends an episode returns the next one's start, and the end in its info."""

    def __init__(self, env: Any, conversion: Conversion, seed: int | None) -> None:
        self.spaces = conversion.spaces
        self._env, self._convert, self._seed = env, conversion, seed

    def reset(self) -> Array:
        seeding = {} if self._seed is None else {"seed": self._seed}
        return self._convert.observations(self._env.reset(**seeding)[0])

    def step(self, actions: NDArray[np.int64]) -> Step:
        convert = self._convert
        observations, rewards, terminated, truncated, info = self._env.step(
            convert.actions(actions)
        )
        truncated = truncated & ~terminated
        finals = {
            int(i): convert.observations(np.array([self._final(i, observations, info)]))[0]
            for i in np.flatnonzero(truncated)
        }
        observations = self._restart(observations, terminated | truncated)
        return Step(convert.observations(observations), rewards, terminated, truncated, finals)

    def _final(self, index: np.intp, observations: Array, info: dict[str, Any]) -> Any:
        return info["final_obs"][index]

    def _restart(self, observations: Array, ended: NDArray[np.bool_]) -> Array:
        return observations

    def close(self) -> None:
        self._env.close()


class NextStepReset(SameStepReset):
    """The step after an episode's end would ignore its action, so we reset before it comes."""

    def __init__(
        self,
        env: Any,
        conversion: Conversion,
        seed: int | None,
        reset_some: Callable[[NDArray[np.bool_]], Array],
    ) -> None:
        super().__init__(env, conversion, seed)
        self._reset_some = reset_some

    def _final(self, index: np.intp, observations: Array, info: dict[str, Any]) -> Any:
        return observations[index]

    def _restart(self, observations: Array, ended: NDArray[np.bool_]) -> Array:
        if ended.any():
            observations[ended] = self._reset_some(ended)
        return observations
