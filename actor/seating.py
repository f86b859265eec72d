"""Decides who plays each row: the current weights, an opponent, or random moves."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..agents.fields import OPPONENT, POOL_SCORE
from ..agents.inference import CURRENT, Moves, Policies, PolicyRunner
from ..agents.spec import RunSpec, SelfPlayConfig, Sides
from ..core.codec import Array
from ..core.spaces import Spaces
from ..envs.rows import Arrays, Episode, Step, random_actions, select

RANDOM = -2
"""Stands for random moves, where other teams have `CURRENT` or a number from 0."""

Team = Mapping[str, PolicyRunner]
"""A runner for each policy, all with weights of the same age."""


class TeamMove(NamedTuple):
    """What one team does in one step, for some rows of one policy."""

    team: int
    ids: Array
    frames: Arrays
    actions: Arrays
    moves: Moves | None = None
    """All that the policy saw and chose, unless the actions are random."""


class Seating:
    """Lets one team play each row. At first, that is the current one everywhere."""

    def __init__(self, spaces: Spaces, copies: int, current: Team, seed: int) -> None:
        self.teams: dict[int, Team] = {CURRENT: current}
        self._spaces = spaces
        self._has_others = False
        """False while the current team is known to play every row."""
        self._random = np.random.default_rng(seed)
        self._seats = {
            policy: np.full((copies, spaces.rows_in_a_copy(policy)), CURRENT)
            for policy in spaces.policy_names
        }

    def seat_opponent(self, copy: int, team: int, sides: Sides, own_side: int) -> None:
        """Gives that team every agent of a copy but those of one side."""
        self._has_others = True
        for policy, group in self._spaces.policies.items():
            is_own = [sides.of_agent[agent] == own_side for agent in group.agents]
            self._seats[policy][copy] = np.where(is_own, CURRENT, team)

    def act(self, policy: str, ids: Array, frames: Arrays, greedy: bool) -> Iterator[TeamMove]:
        """Chooses actions for these rows, and yields them team by team."""
        parts = [(CURRENT, ids, frames)]
        if self._has_others and ((teams := self._teams_of(policy, ids)) != CURRENT).any():
            masks = ((team, teams == team) for team in np.unique(teams).tolist())
            parts = [(team, ids[mask], select(frames, mask)) for team, mask in masks]
        for team, own_ids, own_frames in parts:
            if team == RANDOM:
                spaces = self._spaces.policies[policy].spaces
                actions = random_actions(spaces, own_frames, self._random)
                yield TeamMove(team, own_ids, own_frames, actions)
            else:
                moves = self._act(team, policy, own_ids, own_frames, greedy)
                yield TeamMove(team, own_ids, own_frames, moves.answer.actions, moves)

    def after_step(self, step: Step) -> list[Mapping[str, float]]:
        """Notes the episodes that have ended, and returns any metrics of its own for each."""
        for policy, rows in step.rows.items():
            for ended in filter(len, (rows.outcomes.ended_ids, rows.outcomes.abandoned)):
                for team in self.teams.values():
                    team[policy].end_episodes(ended)
        return [{}] * len(step.episodes)

    def _teams_of(self, policy: str, ids: Array) -> Array:
        return self._seats[policy].take(ids)

    def _act(self, team: int, policy: str, ids: Array, frames: Arrays, greedy: bool) -> Moves:
        return self.teams[team][policy].act(ids, frames, greedy)


class OpponentSampler(Seating):
    """Seats self-play: each new game is against the current weights, or a member of the pool."""

    def __init__(
        self, spec: RunSpec, config: SelfPlayConfig, policies: Policies, current: Team, seed: int
    ) -> None:
        super().__init__(spec.spaces, spec.actor.envs, current, seed)
        self._config = config
        self._policies = policies
        self._sides = Sides(spec.spaces, config)
        self._matches: dict[int, tuple[int, int]] = {}
        """The opponent and the current weights' side, for each copy that plays against the pool."""
        self._unrated: set[int] = set()
        """The copies in whose game another member had to stand in for the opponent."""
        self._random_turns_left = np.zeros(spec.actor.envs, np.int64)
        self._played_at_random: set[int] = set()
        for copy in range(spec.actor.envs):
            self._begin_game(copy)

    def after_step(self, step: Step) -> list[Mapping[str, float]]:
        super().after_step(step)
        metrics = [self._rate(episode) for episode in step.episodes]
        self._random_turns_left[list(self._played_at_random)] -= 1
        self._played_at_random.clear()
        for copy in {*(episode.copy for episode in step.episodes), *step.failed}:
            self._begin_game(copy)
        return metrics

    def _teams_of(self, policy: str, ids: Array) -> Array:
        copies = ids // self._spaces.rows_in_a_copy(policy)
        is_opening = self._random_turns_left[copies] > 0
        self._played_at_random.update(copies[is_opening].tolist())
        return np.where(is_opening, RANDOM, super()._teams_of(policy, ids))

    def _act(self, team: int, policy: str, ids: Array, frames: Arrays, greedy: bool) -> Moves:
        moves = super()._act(team, policy, ids, frames, greedy)
        if team not in (CURRENT, moves.answer.version):  # a restarted inference role has lost it
            self._unrated.update((ids // self._spaces.rows_in_a_copy(policy)).tolist())
        return moves

    def _begin_game(self, copy: int) -> None:
        self._matches.pop(copy, None)
        self._unrated.discard(copy)
        opponent, side = CURRENT, 0
        if self._random.random() >= self._config.current_share:
            opponent, side = self._offered(), int(self._random.integers(self._sides.count))
            self._matches[copy] = (opponent, side)
        self.seat_opponent(copy, opponent, self._sides, side)
        self._random_turns_left[copy] = self._random.geometric(1 - self._config.random_opening) - 1

    def _offered(self) -> int:
        """Returns the member that the learner offers now, and drops those that no game needs."""
        member = self._policies.offered
        if member not in self.teams:
            needed = {CURRENT, *(opponent for opponent, _ in self._matches.values())}
            self.teams = {key: team for key, team in self.teams.items() if key in needed}
            self.teams[member] = {
                name: runner.with_inference(self._policies.get(name, member))
                for name, runner in self.teams[CURRENT].items()
            }
        return member

    def _rate(self, episode: Episode) -> Mapping[str, float]:
        if episode.copy not in self._matches or episode.copy in self._unrated:
            return {}
        opponent, side = self._matches[episode.copy]
        return {OPPONENT: opponent, POOL_SCORE: self._sides.score(episode.returns, side)}
