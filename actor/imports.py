"""Checks which modules a run may make an actor, or the inference role, import.

Whoever can publish weights must not thereby be able to run code on every actor.
"""

from collections.abc import Collection

from ..agents.spec import RunSpec
from ..core.errors import ConfigError
from ..core.imports import module_of
from ..envs.names import user_modules


def policy_modules(spec: RunSpec) -> set[str]:
    return {module_of(spec.network.type), module_of(spec.agent_type)} - {""}


def actor_modules(spec: RunSpec) -> set[str]:
    is_local = spec.actor.inference == "local"
    return user_modules(spec.env) | (policy_modules(spec) if is_local else set())


def check_allowed(needed: set[str], allowed: Collection[str]) -> None:
    if missing := sorted(needed.difference(allowed)):
        raise ConfigError(
            f"The run needs this process to import {', '.join(map(repr, missing))}. If you trust "
            "that code, start it with --allow-import for each module."
        )
