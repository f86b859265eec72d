"""Handles the names and seeds of environments, agents and policies. It imports no environment."""

import fnmatch
import os
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ..core.errors import ConfigError, suggest
from ..core.imports import module_of
from ..core.spaces import EnvConfig, Spaces

FAMILIES = ("procgen", "atari", "envpool")
"""These prefixes of an id name a back end rather than a module."""
GAMES = "pettingzoo"
"""This prefix marks a multi-agent game. A module or an import path follows it."""

PROCGEN_GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball"),
    *("fruitbot", "heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)

_MAX_NAME_LENGTH = 32
_MAX_LISTED_AGENTS = 16


def split_id(env_id: str) -> tuple[str, str]:
    """Returns an id's family or module, which may be empty, and its name."""
    prefix, _, name = env_id.partition(":") if is_game(env_id) else env_id.rpartition(":")
    return prefix, name


def is_game(env_id: str) -> bool:
    return env_id.startswith(f"{GAMES}:")


def is_registry_id(game: str) -> bool:
    """Returns whether a game is named as in `classic/chess-v6`, and not by a module or a class."""
    return bool(re.search("[/-]", game))


def user_modules(config: EnvConfig) -> set[str]:
    """Returns the modules that these settings make a process import to build the environment."""
    prefix, name = split_id(config.id)
    if prefix == GAMES:
        prefix = name.rpartition(":")[0] if is_registry_id(name) else name.partition(":")[0]
    from_id = {prefix} - {"", *FAMILIES}
    return from_id | {module_of(wrapper.type) for wrapper in config.wrappers}


def derive_seed(*sources: int) -> int:
    """Mixes the sources into a seed that is small enough for native libraries.

    The mixing keeps actors with neighbouring seeds from sharing episodes.
    """
    return int(np.random.SeedSequence(sources).generate_state(1)[0]) % 2**30


def name_for(agents: Collection[str], taken: Collection[str]) -> str:
    """Returns an unused policy name: its agents' common name without their numbers, or `shared`."""
    stems = {re.sub(r"[\W_]*\d+$", "", agent) for agent in agents}
    stem = re.sub(r"[^\w-]", "_", stems.pop() if len(stems) == 1 else "", flags=re.ASCII)
    stem = stem[:_MAX_NAME_LENGTH] or "shared"
    names = (f"{stem}-{number}" for number in range(2, len(taken) + 3))
    return next(name for name in (stem, *names) if name not in taken)


def patterns_for(spaces: Spaces) -> dict[str, tuple[str, ...]]:
    """Returns a game's `policies` setting. It lists many agents as one pattern, if that fits."""
    patterns = {}
    for name, group in spaces.policies.items():
        pattern = os.path.commonprefix(group.agents) + "*"  # noqa: RUF071 (these are not paths)
        is_exact = set(fnmatch.filter(spaces.agents, pattern)) == set(group.agents)
        patterns[name] = (
            (pattern,) if is_exact and len(group.agents) > _MAX_LISTED_AGENTS else group.agents
        )
    return patterns


def assign_agents(
    patterns: Mapping[str, Sequence[str]], agents: Sequence[str], setting: str
) -> dict[str, str]:
    """Maps each agent that matches a pattern to that pattern's key."""
    keys: dict[str, str] = {}
    known = set(agents)
    for key, key_patterns in patterns.items():
        for pattern in key_patterns:
            matched = [pattern] if pattern in known else fnmatch.filter(agents, pattern)
            if not matched:
                hint = suggest(pattern, agents)
                raise ConfigError(f"{setting}: the game has no agent like {pattern!r}. {hint}")
            for agent in matched:
                if keys.setdefault(agent, key) != key:
                    raise ConfigError(f"{setting}: {agent!r} is in {keys[agent]}, and in {key}.")
    return keys
