"""From a game's agents to `Spaces`, in which those with equal spaces share a policy."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ...core.errors import ConfigError
from ...core.spaces import GLOBAL_STATE, EnvConfig, Group, Part, Spaces
from ..describe import describe
from ..failures import explaining
from ..layout import interpret
from ..names import name_for
from .turns import Game

_LARGEST_STATE = 10_000


def describe_game(game: Game, config: EnvConfig, masked_by_info: Collection[str]) -> Spaces:
    """The game must have been reset. `masked_by_info` are the agents with a mask in `info`."""
    kinds: list[tuple[Any, Any]] = []
    members: dict[int, list[str]] = {}
    for name, agent in game.agents.items():
        with explaining(f"Reading the spaces of {name!r} in {config.id}"):
            kind = (game.env.observation_space(agent), game.env.action_space(agent))
        kinds += [kind] * (kind not in kinds)
        members.setdefault(kinds.index(kind), []).append(name)
    state = {GLOBAL_STATE: _state_part(game, config)} if config.global_state else {}
    groups: dict[str, Group] = {}
    for kind, agents in zip(kinds, members.values(), strict=True):
        has_masks = any(agent in masked_by_info for agent in agents)
        spaces = describe(*kind, config.action_masks, "info" if has_masks else None)
        spaces = spaces.model_copy(update={"observations": spaces.observations | state})
        groups[name_for(agents, groups)] = Group(agents=tuple(agents), spaces=spaces)
    return interpret(Spaces(observations={}, actions={}, policies=groups), config.observations)


def _state_part(game: Game, config: EnvConfig) -> Part:
    with explaining(f"Calling state() of {config.id}, for env.global_state,"):
        size = np.asarray(game.env.state(), np.float32).size
    if size > _LARGEST_STATE:
        raise ConfigError(
            f"The state of {config.id} has {size:,} numbers, and a critic takes {_LARGEST_STATE:,} "
            "at most. Shrink it in a wrapper, or remove env.global_state."
        )
    return Part(kind="vector", shape=(size,))
