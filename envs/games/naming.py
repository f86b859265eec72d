"""Names for policies, and the patterns by which settings name agents. It imports no game."""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence

from ...core.errors import ConfigError
from ...core.suggest import suggest

_LONGEST_NAME = 32


def name_for(agents: Collection[str], taken: Collection[str]) -> str:
    """A policy's name: what its agents' names have before their numbers, if that is the same."""
    stems = {re.sub(r"[\W_]*\d+$", "", agent) for agent in agents}
    stem = re.sub(r"[^\w-]", "_", stems.pop() if len(stems) == 1 else "", flags=re.ASCII)
    stem = stem[:_LONGEST_NAME] or "shared"
    names = (f"{stem}-{number}" for number in range(2, len(taken) + 3))
    return next(name for name in (stem, *names) if name not in taken)


def assign_agents(
    patterns: Mapping[str, Sequence[str]], agents: Sequence[str], setting: str
) -> dict[str, str]:
    """The key whose patterns each agent matches, for those that match any."""
    keys: dict[str, str] = {}
    for key, own in patterns.items():
        for pattern in own:
            matched = [pattern] if pattern in agents else fnmatch.filter(agents, pattern)
            if not matched:
                hint = suggest(pattern, agents)
                raise ConfigError(f"{setting}: the game has no agent like {pattern!r}. {hint}")
            for agent in matched:
                if keys.setdefault(agent, key) != key:
                    raise ConfigError(f"{setting}: {agent!r} is in {keys[agent]}, and in {key}.")
    return keys
