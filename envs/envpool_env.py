"""Builds and steps any EnvPool environment."""

from typing import Any

import numpy as np

from ..core.codec import Array
from ..core.errors import ConfigError, suggest
from ..core.imports import require
from ..core.spaces import MaskSource
from .batched import AtariRules, BatchedEnvs, BatchedStep, Rules, copy_rows, indices
from .conversion import MASK_KEY, numbers_in
from .copies import EnvRequest
from .describe import describe
from .failures import Watchdog, explaining
from .layout import interpret
from .rows import Arrays, Environments

_POOL_KEYS = ("env_id", "players", "elapsed_step")


def make_envpool(
    task: str, request: EnvRequest, seed: int, watchdog: Watchdog, rules: Rules | None = None
) -> Environments:
    config = request.config
    count = len(request.copies)
    require("envpool", f"envpool:{task}", "pip install envpool")
    import envpool

    if task not in (tasks := envpool.list_all_envs()):
        raise ConfigError(f"Unknown environment 'envpool:{task}'. {suggest(task, tasks)}")
    defaults = envpool.make_spec(task).config
    if config.args.get("max_num_players", defaults.max_num_players) > 1:
        raise ConfigError(
            f"{config.id} is a game of several players, and EnvPool's are not supported. "
            "Name a PettingZoo game in env.id."
        )
    known = defaults._fields
    for key in config.args.keys() - set(known):
        raise ConfigError(f"Unknown setting 'env.args.{key}'. {suggest(key, known)}")
    # Unseeded, every pool would play the same episodes. The seed cannot be given to `reset`.
    args = {"num_threads": 1, **config.args, "num_envs": count, "batch_size": count, "seed": seed}
    if "episodic_life" in known:
        rules = AtariRules(args.pop("episodic_life", False), args.pop("reward_clip", False))
    if request.rendering:
        args["render_mode"] = "rgb_array"
    with explaining(f"Making {config.id} from env.args"):
        env = envpool.make(task, env_type="gymnasium", **args)
    source: MaskSource | None = "info" if f"info:{MASK_KEY}" in env.spec.state_array_spec else None
    spaces = describe(env.observation_space, env.action_space, config.action_masks, source)
    return _EnvPool(env, interpret(spaces, config), count, seed, watchdog, rules)


class _EnvPool(BatchedEnvs):
    def render(self) -> Array:
        return np.asarray(self._env.render()[0])

    def _read(self, batch: Any, info: dict[str, Any]) -> Arrays:
        return self._convert.batched_observations(batch, info.get(MASK_KEY))

    def _reset(self) -> Arrays:
        return self._read(*self._env.reset())

    def _step(self, actions: Any) -> BatchedStep:
        batch, rewards, terminated, truncated, info = self._env.step(actions)
        observations = self._read(batch, info)
        outcomes = self._outcomes(rewards, terminated, truncated)
        outcomes = outcomes._replace(last_observations=copy_rows(observations, outcomes.ended))
        own = {key: values for key, values in info.items() if key not in _POOL_KEYS}
        infos = {i: numbers_in(own, i) for i in indices(outcomes.ended)}
        # The step after an episode's end would ignore its action, so we reset before it comes.
        if infos:
            batch, first_info = self._env.reset(np.array(list(infos), np.int32))
            for name, starts in self._read(batch, first_info).items():
                observations[name][first_info["env_id"]] = starts
        has_won = info.get("prev_level_complete")
        return BatchedStep(observations, outcomes, infos, info.get("lives"), has_won=has_won)
