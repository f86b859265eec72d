"""Any registered Gymnasium environment."""

import importlib
import sys
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from ..core.errors import ConfigError
from ..core.suggest import suggest
from .conversion import Conversion
from .names import PROCGEN_GAMES
from .resets import NextStepReset, SameStepReset
from .vector import VectorEnv


def _find(env_id: str) -> gymnasium.envs.registration.EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module:
        # Last, so that a user's file never shadows a library.
        sys.path.append(str(Path.cwd()))
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            near = suggest(module, ["procgen", "envpool"])
            hint = near if near.startswith("Did") else "Install it, or run from its folder."
            raise ConfigError(f"Cannot import {module!r} for env.id: {error}. {hint}") from None
    if name not in gymnasium.registry:
        known = [*gymnasium.registry, *(f"procgen:{game}" for game in PROCGEN_GAMES)]
        raise ConfigError(f"Unknown environment {env_id!r}. {suggest(name, known)}")
    return gymnasium.registry[name]


def make_gymnasium(env_id: str, args: dict[str, Any], count: int, seed: int) -> VectorEnv:
    spec = _find(env_id)
    how: dict[str, Any] = {}
    if spec.entry_point is not None:
        vector_args = {"autoreset_mode": AutoresetMode.SAME_STEP, "copy": False}
        how = {"vectorization_mode": "sync", "vector_kwargs": vector_args}
    try:
        return adapt(gymnasium.make_vec(spec, count, **how, **args), seed)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise ConfigError(f"{env_id} cannot be made: {error}") from None
    except TypeError as error:
        if "argument" not in str(error):
            raise
        reason = str(error).partition(" was raised from")[0]
        raise ConfigError(f"env.args do not suit {env_id}: {reason}.") from None


def adapt(env: gymnasium.vector.VectorEnv[Any, Any, Any], seed: int) -> VectorEnv:
    conversion = Conversion(env.single_observation_space, env.single_action_space)
    if env.metadata.get("autoreset_mode") == AutoresetMode.SAME_STEP:
        return SameStepReset(env, conversion, seed)
    if not isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        raise ConfigError(
            f"{type(env.unwrapped).__name__} resets on the next step and cannot reset single "
            "environments. Register it with an entry_point, or give it same-step autoreset."
        )
    return NextStepReset(
        env, conversion, seed, lambda ended: env.reset(options={"reset_mask": ended})[0][ended]
    )
