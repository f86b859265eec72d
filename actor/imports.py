"""Checks which modules a run may make an actor import.

Whoever can publish weights must not thereby be able to run code on every actor.
"""

from collections.abc import Collection

from ..agents.spec import RunSpec
from ..core.errors import ConfigError
from ..core.imports import module_of
from ..envs.names import user_modules


def needed_modules(spec: RunSpec) -> list[str]:
    own = {module_of(spec.network.type), module_of(spec.agent_type)}
    return sorted((user_modules(spec.env) | own) - {""})


def check_allowed(spec: RunSpec, allowed: Collection[str]) -> None:
    if missing := [module for module in needed_modules(spec) if module not in allowed]:
        raise ConfigError(
            f"The run needs this actor to import {', '.join(map(repr, missing))}. If you trust "
            "that code, start the actor with --allow-import for each module."
        )
