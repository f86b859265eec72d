"""Who plays each seat of an actor's games: the current weights, a member of the pool, or chance."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from ..agents.fields import OPPONENT, POOL_SCORE, Figures
from ..agents.inference import Inference
from ..agents.spec import OFFERED, RunSpec, Sides
from ..core.state_names import under
from ..envs.games.chance import random_actions
from ..envs.games.rounds import Asked, Result
from ..envs.vector import Arrays

if TYPE_CHECKING:
    from ..agents.local_inference import LocalInference

CURRENT = -1
"""Stands for the newest weights, where a member of the pool has its number."""
CHANCE = -2


class _Match(NamedTuple):
    opponent: int
    side: int
    """That of the current weights."""


class Lineup:
    """It holds the member that the learner offers now, and those whose games are not over."""

    def __init__(self, spec: RunSpec, current: Mapping[str, Inference], seed: int) -> None:
        self.teams: dict[int, Mapping[str, Inference]] = {CURRENT: current}
        """Each team has an inference for each policy."""
        self.players = np.full(spec.actor.envs * len(spec.spaces.agents), CURRENT)
        """The team of each seat. In its game's opening, that is chance."""
        self._after_opening = self.players.copy()
        self._openings: dict[int, int] = {}
        """By game, the random turns that are left."""
        self._spec = spec
        self._sides = Sides(spec.spaces, spec.self_play) if spec.self_play else None
        self._random = np.random.default_rng(seed)
        self._matches: dict[int, _Match] = {}
        self._offer: Mapping[str, Any] = {}

    def load(self, tensors: dict[str, Any], version: int) -> None:
        for name, inference in self.teams[CURRENT].items():
            inference.load(under(self._spec.prefix_of(name), tensors), version)
        self._offer = tensors.get(OFFERED, {})

    def begin(self, game: int) -> None:
        """Draws the players of a new game."""
        if not (self._sides and self._spec.self_play):
            return
        self._matches.pop(game, None)
        seats = self.seats_of(game)
        players = self._after_opening[seats]
        players[:] = CURRENT
        if self._random.random() >= self._spec.self_play.current_share:
            match = _Match(self._offered(), int(self._random.integers(self._sides.count)))
            players[[side != match.side for side in self._sides.of_agent.values()]] = match.opponent
            self._matches[game] = match
        self.players[seats] = CHANCE
        self._openings[game] = self._random.geometric(1 - self._spec.self_play.random_opening) - 1

    def next_turn(self) -> None:
        for game, left in self._openings.items():
            if not left:
                self.players[self.seats_of(game)] = self._after_opening[self.seats_of(game)]
        self._openings = {game: left - 1 for game, left in self._openings.items() if left}

    def seats_of(self, game: int) -> slice:
        agents = len(self._spec.spaces.agents)
        return slice(game * agents, (game + 1) * agents)

    def guess(self, asked: Asked) -> Arrays:
        return random_actions(self._spec.spaces, asked, self._random)

    def figures(self, result: Result) -> Figures:
        if not (self._sides and (match := self._matches.get(result.game))):
            return {}
        return {OPPONENT: match.opponent, POOL_SCORE: self._sides.score(result.returns, match.side)}

    def _offered(self) -> int:
        number: int = self._offer["number"]
        if number not in self.teams:
            needed = {CURRENT, *(match.opponent for match in self._matches.values())}
            self.teams = {key: team for key, team in self.teams.items() if key in needed}
            self.teams[number] = {
                name: cast("LocalInference", inference).with_weights(
                    under(self._spec.prefix_of(name), self._offer["weights"]),
                    int(self._random.integers(2**30)),
                )
                for name, inference in self.teams[CURRENT].items()
            }
        return number
