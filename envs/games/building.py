"""Finds and builds one PettingZoo environment, with the user's arguments and wrappers."""

import functools
from collections.abc import Callable
from typing import Any

from ...core.errors import ConfigError
from ...core.imports import import_class, import_module, is_import_path, require_extra
from ...core.spaces import EnvConfig
from ..failures import explaining
from ..gymnasium_env import call_with
from ..names import split_id
from .turns import Game, ParallelGame, TurnBasedGame


def find_maker(env_id: str) -> Callable[..., Any]:
    require_extra("pettingzoo", "pettingzoo")
    name = split_id(env_id)[1]
    with explaining(f"Importing {name!r} for env.id"):
        if is_import_path(name):
            return import_class(name, _interfaces(), "env.id")
        module = import_module(name, "env.id")
    for function in ("parallel_env", "env"):  # the first is quicker, where a game has both
        if callable(maker := getattr(module, function, None)):
            found: Callable[..., Any] = maker
            return found
    raise ConfigError(
        f"{name} has no function `parallel_env` or `env`. In env.id, name a game's module, as in "
        "pettingzoo:mpe2.simple_spread_v4, or a class, as in pettingzoo:my_module:MyGame."
    )


def build_game(config: EnvConfig, rendering: bool) -> Game:
    make = find_maker(config.id)
    with explaining(f"Making {config.id} from env.id and env.args"):
        env = call_with(make, config.args | ({"render_mode": "rgb_array"} if rendering else {}))
    for index, wrapper in enumerate(config.wrappers):
        setting = f"env.wrappers.{index}"
        with explaining(f"Making {wrapper.type} from {setting}"):
            kind: Callable[..., Any] = import_class(wrapper.type, _interfaces(), setting)
            env = call_with(functools.partial(kind, env), wrapper.args)
    if not isinstance(env, _interfaces()):
        raise ConfigError(f"{config.id} must be a ParallelEnv or an AECEnv, not {type(env)}.")
    if not getattr(env, "possible_agents", None):
        raise ConfigError(f"{config.id} must list every agent that can join in `possible_agents`.")
    return (ParallelGame if isinstance(env, _interfaces()[0]) else TurnBasedGame)(env)


def _interfaces() -> tuple[type[Any], type[Any]]:
    from pettingzoo import AECEnv, ParallelEnv

    return ParallelEnv, AECEnv
