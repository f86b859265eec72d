"""Back ends that step all their environments in one call, with Gymnasium's vector `step`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.spaces import EnvConfig, Spaces
from .conversion import Conversion, numbers_in
from .failures import Watchdog
from .lives import AtariRules
from .pictures import picture_of
from .vector import Array, Arrays, Step, row_of


class BatchedEnvs:
    """Environments that are stepped in one call.

    One of them cannot be rebuilt alone, so an error is raised, and a hang ends the process.
    """

    def __init__(
        self,
        env: Any,
        spaces: Spaces,
        config: EnvConfig,
        seed: int,
        rules: AtariRules | None = None,
    ) -> None:
        self._rules = rules
        self.spaces = spaces
        self._env = env
        self._convert = Conversion(spaces)
        self._seed: int | None = seed
        self._watchdog = Watchdog(config.timeout_seconds, interrupts=False)

    def reset(self) -> Arrays:
        with self._watchdog:
            self._observations = self._reset()
        self._seed = None
        if self._rules:
            self._rules.reset()
        return self._observations

    def step(self, actions: Arrays) -> Step:
        with self._watchdog:
            step, info = self._step(self._convert.batched_actions(actions))
        self._observations = step.observations
        step = step._replace(rewards=step.rewards.astype(np.float32, copy=False))
        return self._rules.apply(step, info["lives"]) if self._rules else step

    def render(self) -> Array:
        return picture_of(self._observations, self.spaces)

    def close(self) -> None:
        self._env.close()
        self._watchdog.close()

    def _reset(self) -> Arrays:
        return self._convert.batched_observations(self._env.reset(seed=self._seed)[0])

    def _step(self, actions: Any) -> tuple[Step, dict[str, Any]]:
        """For those that start the next episode in the step that ends one."""
        batch, rewards, terminated, truncated, info = self._env.step(actions)
        truncated = truncated & ~terminated
        finals = {
            i: row_of(self._convert.observation(info["final_obs"][i]), 0)
            for i in indices(truncated)
        }
        observations = self._convert.batched_observations(batch)
        last = info.get("final_info")
        infos = {i: numbers_in(last, i) for i in indices(terminated | truncated)}
        return Step(observations, rewards, terminated, truncated, finals, infos=infos), info


def indices(flags: NDArray[np.bool_]) -> list[int]:
    return [int(index) for index in np.flatnonzero(flags)]
