"""Finds an agent by its name or import path. Only the user's own makes it import torch.

A built-in agent is a folder NAME here, with `NameConfig` in config.py and `Name` in agent.py.
"""

import functools
import importlib
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import ConfigError
from ..core.imports import import_class, is_import_path
from ..core.settings import Raw, validate
from . import format1
from .config import DATASET, QUEUE, AgentConfig, DataPlan

if TYPE_CHECKING:
    from .agent import Agent

BUILT_IN = [found.name for found in pkgutil.iter_modules([Path(__file__).parent]) if found.ispkg]
_USUAL = {QUEUE: "ppo", DATASET: "bc"}


@functools.cache
def _built_in_config(name: str) -> type[AgentConfig]:
    module = importlib.import_module(f".{name}.config", __package__)
    found: type[AgentConfig] = getattr(module, f"{name.capitalize()}Config")
    return found


def agent_class(name: str) -> type["Agent[Any, Any]"]:
    from .agent import Agent

    if name not in BUILT_IN:
        return import_class(name, Agent, "algorithm.type")
    module = importlib.import_module(f".{name}.agent", __package__)
    found: type[Agent[Any, Any]] = getattr(module, name.capitalize())
    return found


def config_class(name: str) -> type[AgentConfig]:
    return _built_in_config(name) if name in BUILT_IN else agent_class(name).config_type


def nearest_built_in(settings: Raw, has_dataset: bool = False) -> type[AgentConfig]:
    """The agent's own class if it is built in, or that of the one it is like. Imports nothing."""
    usual = _USUAL[DATASET if has_dataset else QUEUE]
    key, name = "type", settings.get("type", usual)
    if isinstance(name, str) and is_import_path(name):
        key, name = "like", settings.get("like") or usual
    if name not in BUILT_IN:
        other = " or an import path, as in my_module:MyClass" * (key == "type")
        raise ConfigError(
            f"Bad value {name!r} for 'algorithm.{key}': should be {', '.join(BUILT_IN)}{other}."
        )
    return _built_in_config(name)


def choose_config(settings: Raw, has_dataset: bool) -> tuple[type[AgentConfig], Raw]:
    """The class that validates the user's `algorithm` group, and the values to give it."""
    nearest = nearest_built_in(settings, has_dataset)
    like = next(name for name in BUILT_IN if _built_in_config(name) is nearest)
    settings = {"type": like} | settings
    if settings["type"] in BUILT_IN:
        if settings.get("like") or settings.get("args"):
            raise ConfigError(
                "Bad settings in 'algorithm': args and like are for your own algorithm: set type "
                "to its import path."
            )
        return nearest, _without_unused(settings, nearest)
    from .agent import Agent
    from .algorithm import Algorithm

    own = import_class(settings["type"], (Agent, Algorithm), "algorithm.type")
    if issubclass(own, Agent):
        return own.config_type, _with_like(settings, own.config_type.plan, nearest.plan)
    if like not in format1.CONFIGS:
        raise ConfigError(
            f"An Algorithm can be like {', '.join(format1.CONFIGS)}, but not {like}. "
            "Change algorithm.like, or subclass Agent."
        )
    return format1.algorithm_config(like), settings | ({"like": like} if has_dataset else {})


def _with_like(settings: Raw, needed: DataPlan, found: DataPlan) -> Raw:
    """`like` tells the server and feeders of the data, since they never import the agent."""
    suitable = [name for name in BUILT_IN if _built_in_config(name).plan == needed]
    if not settings.get("like"):
        return settings | {"like": _USUAL.get(needed, suitable[-1])}
    if found != needed:
        raise ConfigError(
            f"{settings['type']} learns from a {needed.name}. Remove algorithm.like, or set it to "
            f"{' or '.join(suitable)}."
        )
    return settings


def _without_unused(settings: Raw, config: type[AgentConfig]) -> Raw:
    """Other agents' keys are refused, except at the defaults that format 1 stored them with."""
    known = {key for name in BUILT_IN for key in _built_in_config(name).model_fields} | {"args"}
    foreign = {k: v for k, v in settings.items() if k in known and k not in config.model_fields}
    usual = format1.FlatKeys()
    for key, value in foreign.items():
        is_flat = key in format1.FlatKeys.model_fields
        if not (
            is_flat
            and validate(format1.FlatKeys, {key: value}, "algorithm").model_dump()
            == usual.model_dump()
        ):
            raise ConfigError(
                f"Bad settings in 'algorithm': {key} does not apply to {settings['type']}."
            )
    return {key: value for key, value in settings.items() if key not in foreign}
