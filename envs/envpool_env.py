"""Any EnvPool environment."""

from typing import Any

import numpy as np

from ..core.errors import ConfigError
from ..core.extras import require
from ..core.suggest import suggest
from .conversion import Conversion
from .resets import NextStepReset
from .vector import VectorEnv


def make_envpool(task: str, args: dict[str, Any], count: int, seed: int) -> VectorEnv:
    require("envpool", f"envpool:{task}", "pip install envpool")
    import envpool

    if task not in (tasks := envpool.list_all_envs()):
        raise ConfigError(f"Unknown environment 'envpool:{task}'. {suggest(task, tasks)}")
    known = envpool.make_spec(task).config._fields
    for key in args.keys() - set(known):
        raise ConfigError(f"Unknown setting 'env.args.{key}'. {suggest(key, known)}")
    # Unseeded, every pool would play the same episodes. The seed cannot be given to `reset`.
    settings = {"num_threads": 1, **args, "num_envs": count, "batch_size": count, "seed": seed}
    env = envpool.make(task, env_type="gymnasium", **settings)
    return NextStepReset(
        env,
        Conversion(env.observation_space, env.action_space),
        None,
        lambda ended: env.reset(np.flatnonzero(ended).astype(np.int32))[0],
    )
