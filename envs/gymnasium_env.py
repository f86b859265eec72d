"""Finds and builds one Gymnasium environment, with the user's arguments and wrappers."""

import contextlib
import functools
import importlib
import logging
import re
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from ..core.env_config import EnvConfig
from ..core.errors import ConfigError
from ..core.extras import install_command, require
from ..core.imports import import_class, import_module
from ..core.suggest import suggest
from .atari_env import import_ale
from .failures import explaining
from .names import FAMILIES, PROCGEN_GAMES, split_id

log = logging.getLogger(__name__)

Env = gymnasium.Env[Any, Any]


def find_spec(env_id: str) -> EnvSpec:
    module, name = split_id(env_id)
    if module:
        try:
            with explaining(f"Importing {module!r} for env.id"):
                import_module(module, "env.id")
        except ConfigError as error:
            near = suggest(module, FAMILIES)
            raise ConfigError(f"{error} {near}" if near.startswith("Did") else error) from None
    if name not in gymnasium.registry and re.match(r"ALE/|\w+NoFrameskip-v", name):
        import_ale()
    if name not in gymnasium.registry:
        known = [*gymnasium.registry, *(f"procgen:{game}" for game in PROCGEN_GAMES)]
        raise ConfigError(f"Unknown environment {env_id!r}. {suggest(name, known)}")
    spec = gymnasium.registry[name]
    if str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        _prepare_mujoco()
    return spec


def _prepare_mujoco() -> None:
    for needed in ("mujoco", "imageio"):
        require(needed, f"The 'mujoco' extra ({needed})", install_command("mujoco"))
    # Otherwise it prints each warning for every copy, and leaves MUJOCO_LOG.TXT behind.
    with explaining("Importing MuJoCo"):
        importlib.import_module("mujoco").set_mju_user_warning(_warn_once)


@functools.lru_cache
def _warn_once(text: str) -> None:
    log.warning("MuJoCo: %s", text, extra={"once": text})


def build(config: EnvConfig, rendering: bool) -> Env:
    spec = find_spec(config.id)
    # Our own checks of the observations cover every step, and name the part that is wrong.
    args = {"disable_env_checker": True, **config.args}
    with explaining(f"Making {config.id} from env.id and env.args"):
        env = gymnasium.make(spec, **args)
        # Only an instance knows its modes, and one without them may not take the argument.
        if rendering and "rgb_array" in env.metadata.get("render_modes", ()):
            env.close()
            args["render_mode"] = "rgb_array"
            env = gymnasium.make(spec, **args)
    with contextlib.ExitStack() as unless_wrapped:
        unless_wrapped.callback(env.close)
        for index, wrapper in enumerate(config.wrappers):
            setting = f"env.wrappers.{index}"
            with explaining(f"Making {wrapper.type} from {setting}"):
                env = import_class(wrapper.type, gymnasium.Wrapper, setting)(env, **wrapper.args)
        unless_wrapped.pop_all()
    return env
