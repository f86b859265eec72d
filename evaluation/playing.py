"""Plays whole episodes with a checkpoint's policies, for evaluation and for recording."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..actor.recorders import EpisodeRecorder
from ..actor.rollout import Rollout
from ..actor.seating import RANDOM, Seating, Team
from ..agents.agent import Policy
from ..agents.inference import CURRENT, PolicyRunner
from ..agents.local_inference import LocalInference
from ..agents.spec import RunSpec, Sides, learner_threads
from ..core.codec import Array
from ..core.errors import HeadraceError
from ..core.machine import usable_cores
from ..core.spaces import SECONDS_TO_BUILD, EnvConfig, Spaces
from ..core.stopping import Stop
from ..envs.factory import make_envs
from ..envs.names import derive_seed
from ..envs.rows import Arrays, Environments, Episode, Step
from ..runs.checkpoints import Checkpoint
from .policy import restore_policy, select_policy
from .video import Video, open_video

MAX_COPIES = 32
_SECONDS_TO_ACT = 60.0
_OPPONENT = 0


class Played(NamedTuple):
    episode: Episode
    is_cut_short: bool
    steps: Arrays
    """The fields of the episode's trajectory. It is empty unless the player records."""


class Contestant:
    """All the policies of one checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.spec = checkpoint.state.spec
        self._policies: dict[str, Policy] = {
            name: restore_policy(select_policy(checkpoint, name or None, ""), "cpu")
            for name in self.spec.policies
        }

    def team(self, spaces: Spaces, copies: int, seed: int) -> Team:
        """Returns a runner for each policy of `spaces`, whose agents we must group alike."""
        team = {}
        for place, name in enumerate(spaces.policy_names):
            own = self._own_name(spaces, name)
            inference = LocalInference(
                self._policies[own], derive_seed(seed, place) if name else seed
            )
            rows = copies * spaces.rows_in_a_copy(name)
            team[name] = PolicyRunner(inference, self.spec.policies[own], rows)
        return team

    def _own_name(self, spaces: Spaces, name: str) -> str:
        if not name:
            return name
        agent = spaces.policies[name].agents[0]
        return next(
            key for key, group in self.spec.spaces.policies.items() if agent in group.agents
        )


class Match(NamedTuple):
    """Who plays the agents that are not on our side."""

    opponent: Contestant | None
    """None stands for random moves."""
    sides: Sides
    own_side: int


class _EvaluationSeating(Seating):
    """Counts each row's moves, and makes the first `opening` of them random."""

    def __init__(self, spaces: Spaces, copies: int, current: Team, seed: int, opening: int) -> None:
        super().__init__(spaces, copies, current, seed)
        self._has_others = True
        self._opening = opening
        self._moves = {policy: np.zeros_like(seats) for policy, seats in self._seats.items()}

    def moves_by_copy(self) -> Array:
        """Returns the most moves that any agent has made in each copy's episode."""
        return np.asarray(np.max([moves.max(1) for moves in self._moves.values()], 0))

    def after_step(self, step: Step) -> list[Mapping[str, float]]:
        for moves in self._moves.values():
            moves[[episode.copy for episode in step.episodes]] = 0
        return super().after_step(step)

    def _teams_of(self, policy: str, ids: Array) -> Array:
        moves = self._moves[policy].reshape(-1)
        moves[ids] += 1
        return np.where(moves[ids] <= self._opening, RANDOM, super()._teams_of(policy, ids))


@dataclass
class EpisodePlayer:
    """Plays episodes as training does: one after another, in no more copies than an actor has.

    Each copy has a fixed share of them. Taking whichever end first would favour short ones.
    """

    contestant: Contestant
    config: EnvConfig
    spaces: Spaces
    seed: int
    greedy: bool
    max_steps: int
    stop: Stop
    opening: int = 0
    """How many of each agent's first moves are random."""
    video: Path | None = None
    """Where the first episode is filmed."""
    max_copies: int = MAX_COPIES
    records: bool = False
    threads: int | None = None
    expect: Callable[[float], None] = lambda seconds: None
    """Hears, before each piece of work, the most seconds that it may take."""

    def __post_init__(self) -> None:
        spec: RunSpec = self.contestant.spec
        self.max_copies = min(self.max_copies, spec.actor.envs)
        self.config = self.config.model_copy(
            update={"processes": spec.actor.processes(self.config)}
        )
        usual = 1 if spec.network.type == "mlp" else learner_threads(spec, usable_cores(), 1)
        torch.set_num_threads(self.threads or usual)

    def play(self, episodes: int, match: Match | None = None) -> Generator[Played]:
        done = 0
        while done < episodes:  # a copy that is cut short plays no more, so others are built
            copies = min(self.max_copies, episodes - done)
            path, self.video = self.video, None
            self.expect(
                copies * max(self.config.timeout_seconds, SECONDS_TO_BUILD) + _SECONDS_TO_ACT
            )
            seed = derive_seed(self.seed, done)
            with contextlib.ExitStack() as stack:
                envs = make_envs(self.config, self.spaces, copies, seed, rendering=bool(path))
                stack.callback(envs.close)
                video = stack.enter_context(open_video(path)) if path else None
                seating = self._seat(envs.copies, self.seed + done, match)
                shares = np.bincount(
                    np.arange(episodes - done) % envs.copies, minlength=envs.copies
                )
                for played in self._play_out(envs, seating, shares, video):
                    done += 1
                    yield played

    def _seat(self, copies: int, seed: int, match: Match | None) -> _EvaluationSeating:
        ours = self.contestant.team(self.spaces, copies, seed)
        seating = _EvaluationSeating(self.spaces, copies, ours, seed, self.opening)
        if match:
            if match.opponent:
                theirs = match.opponent.team(self.spaces, copies, derive_seed(seed, 0, 1))
                seating.teams[_OPPONENT] = theirs
            for copy in range(copies):
                team = _OPPONENT if match.opponent else RANDOM
                seating.seat_opponent(copy, team, match.sides, match.own_side)
        return seating

    def _play_out(
        self, envs: Environments, seating: _EvaluationSeating, shares: Array, video: Video | None
    ) -> Iterator[Played]:
        """Plays until each copy has finished its share of the episodes, or has been cut short."""
        recorders: Mapping[str, EpisodeRecorder] = {}
        if self.records:
            runner = seating.teams[CURRENT][""]
            recorders = {"": EpisodeRecorder(self.contestant.spec, "", runner, {}, "")}
        rollout = Rollout(envs, seating, recorders, self.greedy)
        first_share = shares[0]
        while shares.any():
            self.stop.check()
            video = video if shares[0] == first_share else None
            if video:
                video.add(envs.render())
            self.expect(envs.copies * self.config.timeout_seconds + _SECONDS_TO_ACT)
            steps = {each.row: each.fields for each in rollout.step()}
            if shares[list(rollout.last_step.failed)].any():
                raise HeadraceError("An environment failed, so there is no result.")
            for episode in (each for each in rollout.last_step.episodes if shares[each.copy]):
                shares[episode.copy] -= 1
                if video and episode.last_frame is not None:
                    video.add(episode.last_frame)
                yield Played(_finite(episode), False, steps.get(episode.copy, {}))
            if (are_cut := (shares > 0) & (seating.moves_by_copy() >= self.max_steps)).any():
                shares[are_cut] = 0
                for episode in (each for each in envs.unfinished() if are_cut[each.copy]):
                    rows = rollout.last_step.rows.get("")
                    cut = (
                        recorders[""].cut_short(episode.copy, rows) if recorders and rows else None
                    )
                    yield Played(_finite(episode), True, cut.fields if cut else {})


def _finite(episode: Episode) -> Episode:
    if not math.isfinite(episode.total):
        raise HeadraceError("An environment gave a non-finite reward, so there is no result.")
    return episode
