"""Evaluates a run of a game: with its policies in every seat, or each side against an opponent."""

import contextlib
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..agents.local_inference import LocalInference
from ..agents.seats import SeatRunner
from ..agents.spec import Sides, learner_threads
from ..core.errors import ConfigError, CorruptError, HeadraceError
from ..core.machine import usable_cores
from ..core.spaces import GLOBAL_STATE, EnvConfig, Spaces
from ..core.stopping import Stop
from ..envs.games.chance import random_actions
from ..envs.games.rounds import Asked, Result
from ..envs.games.vector import Games
from ..envs.names import derive_seed
from ..envs.vector import Array, Arrays
from ..runs.checkpoints import Checkpoint, find_checkpoint, read_checkpoint
from ..runs.folder import CHECKPOINTS
from ..runs.progress import EpisodeMeans, returns_by_policy
from ..runs.remote import readable
from .policy import restore_policy, select_policy
from .request import MOST_ENVS, Evaluation, Played
from .video import Video, filming

RANDOM = "random"
_OUTCOMES = {1.0: "wins", 0.5: "draws", 0.0: "losses"}


class _Player:
    """One policy of a checkpoint."""

    def __init__(self, checkpoint: Checkpoint, name: str, seed: int) -> None:
        own = select_policy(checkpoint, name, "")
        self._inference = LocalInference(restore_policy(own, "cpu"), seed)
        self._runner = SeatRunner(own.state.spec, MOST_ENVS * len(_spaces(checkpoint).agents))

    def act(self, asked: Asked, greedy: bool) -> Arrays:
        return self._runner.act(self._inference, asked, greedy).actions


def play_games(
    wanted: Evaluation, checkpoint: Checkpoint, config: EnvConfig, stop: Stop
) -> tuple[list[Played], dict[str, Any]]:
    """The episodes, and what a game adds to the result."""
    spec = checkpoint.state.spec
    spaces = spec.spaces
    ours = _players(checkpoint, derive_seed(wanted.seed, 0))
    torch.set_num_threads(wanted.threads or learner_threads(spec, usable_cores(), 1))
    # Against itself, the mean return of a zero-sum game is 0 however it plays.
    against = wanted.against or (RANDOM if spec.self_play else None)
    if not against:
        table = _Table(wanted, config, spaces, wanted.opening or 0, stop)
        results = list(table.play([ours[agent] for agent in spaces.agents], wanted.episodes))
        (means := EpisodeMeans(None)).add(returns_by_policy(r.returns, spaces) for r, _ in results)
        episodes = [_played(r, statistics.fmean(r.returns.values()), cut) for r, cut in results]
        return episodes, {"policies": means.means()}

    theirs: Mapping[str, _Player] = {}
    if against != RANDOM:
        other = _read_opponent(readable(against), spaces)
        against = str(other.path)
        theirs = _players(other, derive_seed(wanted.seed, 1))
    # Two greedy policies would play the same game every time.
    opening = int(bool(theirs) and wanted.greedy) if wanted.opening is None else wanted.opening
    table = _Table(wanted, config, spaces, opening, stop)
    episodes, by_side = _play_each_side(table, Sides(spaces, spec.self_play), ours, theirs)
    totals = {kind: sum(own[kind] for own in by_side.values()) for kind in _OUTCOMES.values()}
    return episodes, {"against": against, "opening": opening, **totals, "sides": by_side}


def _play_each_side(
    table: "_Table", sides: Sides, ours: Mapping[str, _Player], theirs: Mapping[str, _Player]
) -> tuple[list[Played], dict[str, dict[str, int]]]:
    """Every side gets the same seeds and openings, so that luck cancels out."""
    episodes = []
    by_side = {}
    for side in range(sides.count):
        own = [agent for agent, its in sides.of_agent.items() if its == side]
        seated = [(ours if agent in own else theirs).get(agent) for agent in sides.of_agent]
        counts: Counter[str] = Counter()
        share = len(range(side, table.wanted.episodes, sides.count))
        for result, is_cut in table.play(seated, share):
            episodes.append(_played(result, sides.returns(result.returns, side)[0], is_cut))
            counts[_OUTCOMES[sides.score(result.returns, side)]] += 1
        by_side[", ".join(own)] = {kind: counts[kind] for kind in _OUTCOMES.values()}
    return episodes, by_side


def _played(result: Result, total: float, is_cut_short: bool) -> Played:
    return Played(total, result.length, is_cut_short, result.info)


def _spaces(checkpoint: Checkpoint) -> Spaces:
    return checkpoint.state.spec.spaces


def _players(checkpoint: Checkpoint, seed: int) -> dict[str, _Player]:
    """By agent."""
    players: dict[str, _Player] = {}
    for place, (name, group) in enumerate(_spaces(checkpoint).policies.items()):
        players |= dict.fromkeys(group.agents, _Player(checkpoint, name, derive_seed(seed, place)))
    return players


def _read_opponent(path: Path, spaces: Spaces) -> Checkpoint:
    is_one = path.absolute().parent.name == CHECKPOINTS
    try:
        other = read_checkpoint(path) if is_one else find_checkpoint(path, "last")
    except (ConfigError, CorruptError, OSError) as error:
        raise ConfigError(f"--against takes {RANDOM}, a run or a checkpoint. {error}") from None
    ours, theirs = (each.map(_without_state) for each in (spaces, _spaces(other)))
    if found := ours.difference(theirs, "here", "there"):
        raise ConfigError(f"{path} was trained on another game: {found}. Change --against.")
    return other


def _without_state(spaces: Spaces) -> Spaces:
    seen = {name: part for name, part in spaces.observations.items() if name != GLOBAL_STATE}
    return spaces.model_copy(update={"observations": seen})


@dataclass
class _Table:
    wanted: Evaluation
    config: EnvConfig
    spaces: Spaces
    opening: int
    stop: Stop
    has_filmed: bool = False

    def play(self, seated: list[_Player | None], games: int) -> Iterator[tuple[Result, bool]]:
        """With a player for each agent, or None for chance. Says which games were cut short."""
        for done in range(0, games, MOST_ENVS):
            seed = derive_seed(self.wanted.seed, done)
            path = None if self.has_filmed else self.wanted.video
            self.has_filmed = True
            count = min(MOST_ENVS, games - done)
            with contextlib.ExitStack() as stack:
                group = Games(self.config, self.spaces, count, seed, bool(path), plays_on=False)
                stack.callback(group.close)
                video = stack.enter_context(filming(path)) if path else None
                yield from self._play_out(group, seated, count, seed, video)

    def _play_out(
        self, games: Games, seated: list[_Player | None], count: int, seed: int, video: Video | None
    ) -> Iterator[tuple[Result, bool]]:
        random = np.random.default_rng(seed)
        firsts = np.tile([seated.index(player) for player in seated], count)
        moves = np.zeros(len(firsts), np.int64)
        now = games.reset()
        while True:
            if video:
                video.add(games.render())
                video = None if any(result.game == 0 for result in now.results) else video
            if not now.asked or moves.max() == self.wanted.max_steps:
                break
            self.stop.check()
            answers = []
            for asked in now.asked:
                actions = self._act(asked, seated, firsts, moves[asked.seats], random)
                answers.append((asked, actions))
                moves[asked.seats] += 1
            now = games.step(answers)
            if now.failed or not np.isfinite([each.reward for each in now.outcomes]).all():
                raise HeadraceError("An environment failed or gave a non-finite reward: no result.")
            yield from ((result, False) for result in now.results)
        yield from ((result, True) for result in games.unfinished())

    def _act(
        self,
        asked: Asked,
        seated: list[_Player | None],
        firsts: Array,
        moves: Array,
        random: np.random.Generator,
    ) -> Arrays:
        """A policy sees the opening too, since it may have a memory."""
        actions = random_actions(self.spaces, asked, random)
        keys = firsts[asked.seats]
        for key, part in asked.split(keys):
            if player := seated[key]:
                rows = np.flatnonzero(keys == key)
                is_free = moves[rows] >= self.opening
                for name, chosen in player.act(part, self.wanted.greedy).items():
                    actions[name][rows[is_free]] = chosen[is_free]
        return actions
