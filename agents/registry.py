"""Finds the settings of the built-in agents by name. This module does not import torch.

A built-in agent is a folder NAME here, with `NameConfig` in config.py and `Name` in agent.py.
"""

import functools
import importlib
import pkgutil
from pathlib import Path

from ..core.errors import ConfigError
from ..core.imports import is_import_path
from ..core.settings import Raw
from .config import BUFFER, DATASET, QUEUE, AgentConfig

BUILT_IN = [found.name for found in pkgutil.iter_modules([Path(__file__).parent]) if found.ispkg]
DEFAULT_AGENTS = {QUEUE: "ppo", BUFFER: "sac", DATASET: "bc"}
"""Each kind of data has a default built-in agent."""


@functools.cache
def built_in_config(name: str) -> type[AgentConfig]:
    module = importlib.import_module(f".{name}.config", __package__)
    found: type[AgentConfig] = getattr(module, f"{name.capitalize()}Config")
    return found


def nearest_built_in(settings: Raw, has_dataset: bool = False) -> type[AgentConfig]:
    """Returns the settings class of a built-in agent, or of the one that a user's agent is `like`.

    It never imports the user's code, so the replay server can call it.
    """
    default = DEFAULT_AGENTS[DATASET if has_dataset else QUEUE]
    key, name = "type", settings.get("type", default)
    if isinstance(name, str) and is_import_path(name):
        key, name = "like", settings.get("like") or default
    if name not in BUILT_IN:
        other = " or an import path, as in my_module:MyClass" if key == "type" else ""
        raise ConfigError(
            f"Bad value {name!r} for 'algorithm.{key}': should be {', '.join(BUILT_IN)}{other}."
        )
    return built_in_config(name)
