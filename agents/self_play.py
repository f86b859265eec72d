"""The settings of self-play, and who wins a game. This module does not import torch."""

import statistics
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from ..core.errors import ConfigError
from ..core.settings import Count, Few, Fraction, Settings
from ..core.spaces import Spaces
from ..envs.games.naming import assign_agents

Patterns = Annotated[tuple[str, ...], Field(min_length=1)]
"""Names of agents, in which * and ? stand for any characters, as in a shell."""

OFFERED = ":opponent"
"""Among the published weights: the member of the pool that new games are played against."""


class SelfPlayConfig(Settings):
    enabled: bool | None = None
    """Unset: if the returns of a few random games sum to zero, or any key below is set."""
    pool_size: Annotated[Few, Field(ge=2)] = 16
    every_updates: Count = 16
    """How often the current weights join the pool."""
    current_share: Annotated[Fraction, Field(lt=1)] = 0.5
    """Of games, those in which the current weights play every side."""
    random_opening: Annotated[Fraction, Field(lt=1)] = 0.5
    """The chance that a game's first turn is random, and after each random one, the next."""
    sides: tuple[Patterns, ...] = ()
    """Agents that win or lose together. Unset: each policy's, or with one policy, each alone."""


class Sides:
    def __init__(self, spaces: Spaces, config: SelfPlayConfig | None) -> None:
        groups = [group.agents for group in spaces.policies.values()]
        usual = groups if len(groups) > 1 else [(agent,) for agent in spaces.agents]
        sides = (config and config.sides) or usual
        patterns = {f"side {number}": side for number, side in enumerate(sides)}
        found = assign_agents(patterns, spaces.agents, "self_play.sides")
        if left := [agent for agent in spaces.agents if agent not in found]:
            raise ConfigError(f"self_play.sides: {left[0]!r} is on no side. Add it to one.")
        if len(sides) < 2:
            raise ConfigError("This game has only one side, so there is nobody to play against.")
        self.count = len(sides)
        self.of_agent = {agent: list(patterns).index(found[agent]) for agent in spaces.agents}

    def returns(self, by_agent: Mapping[str, float], side: int) -> tuple[float, float]:
        """The mean return of a side's agents, and of all the others."""
        own = [total for agent, total in by_agent.items() if self.of_agent[agent] == side]
        others = [total for agent, total in by_agent.items() if self.of_agent[agent] != side]
        return statistics.fmean(own or [0]), statistics.fmean(others or [0])

    def score(self, by_agent: Mapping[str, float], side: int) -> float:
        """1 for a win, 0.5 for a draw and 0 for a loss."""
        own, others = self.returns(by_agent, side)
        return 0.5 if own == others else float(own > others)
