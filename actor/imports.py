"""Whoever can publish weights must not thereby be able to run code on every actor."""

from collections.abc import Collection

from ..core.env_config import EnvConfig
from ..core.errors import ConfigError
from ..core.imports import module_of
from ..envs.names import user_modules
from ..nets.config import NetworkConfig


def needed_modules(env: EnvConfig, network: NetworkConfig) -> list[str]:
    return sorted((user_modules(env) | {module_of(network.type)}) - {""})


def check_allowed(env: EnvConfig, network: NetworkConfig, allowed: Collection[str]) -> None:
    if missing := [module for module in needed_modules(env, network) if module not in allowed]:
        raise ConfigError(
            f"The run needs this actor to import {', '.join(map(repr, missing))}. If you trust "
            "that code, start the actor with --allow-import for each module."
        )
