"""Who plays each seat of an actor's games: the current weights, or a member of the pool."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from ..agents.episodes import OPPONENT, POOL_SCORE, Figures
from ..agents.inference import Inference
from ..agents.self_play import OFFERED, Sides
from ..agents.spec import RunSpec
from ..core.state_names import under
from ..envs.games.rounds import Result

if TYPE_CHECKING:
    from ..agents.local_inference import LocalInference

CURRENT = -1
"""Stands for the newest weights, where a member of the pool has its number."""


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
        """The team of each seat."""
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
        players = self.players.reshape(self._spec.actor.envs, -1)[game]
        players[:] = CURRENT
        if self._random.random() >= self._spec.self_play.current_share:
            match = _Match(self._offered(), int(self._random.integers(self._sides.count)))
            players[[side != match.side for side in self._sides.of_agent.values()]] = match.opponent
            self._matches[game] = match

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
