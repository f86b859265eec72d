"""Steps games of several agents, and records the moves of the current weights."""

import math
import statistics
from collections.abc import Iterator

import numpy as np

from ..agents.fields import Figures
from ..agents.seats import SeatRunner
from ..agents.spec import RunSpec
from ..core.spaces import Spaces
from ..core.vitals import TimeSplit
from ..envs.games.rounds import Result, Round
from ..envs.games.vector import Games
from ..envs.vector import Arrays
from ..runs.progress import LENGTH, POLICY_RETURN, returns_by_policy
from .lineup import CHANCE, CURRENT, Lineup
from .seat_recorder import SeatRecorder

_SENT_TOGETHER = 4
"""Trajectories. Fewer cost a round trip each, and more would grow stale."""

ByPolicy = list[tuple[str, Arrays]]


def roll_out_games(
    games: Games, lineup: Lineup, spec: RunSpec, ticket: int, actor: str, clock: TimeSplit
) -> Iterator[tuple[Round, ByPolicy | None]]:
    """Each round, with only the outcomes that are trained on; and trajectories to send."""
    seats = len(lineup.players)
    episodes: list[tuple[float, Figures]] = []
    runners = {}
    recorders = {}
    for name, own in spec.policies.items():
        briefing = lineup.teams[CURRENT][name].brief(seats, ticket)
        runners[name] = SeatRunner(own, seats, briefing.exploration)
        recorders[name] = SeatRecorder(own, actor, seats, briefing.extras, episodes)
    for game in range(spec.actor.envs):
        lineup.begin(game)
    now = games.reset()
    finished: ByPolicy = []
    has_moved = np.zeros(seats, bool)  # in this game, and not by chance
    while True:
        lineup.next_turn()
        answers = []
        for team, asked in (part for a in now.asked for part in a.split(lineup.players[a.seats])):
            if team == CHANCE:
                answers.append((asked, lineup.guess(asked)))
                continue
            asked.starts[~has_moved[asked.seats]] = True
            has_moved[asked.seats] = True
            clock.begin("inference")
            moves = runners[asked.policy].act(lineup.teams[team][asked.policy], asked)
            answers.append((asked, moves.actions))
            clock.begin("other")
            if team == CURRENT:
                full = recorders[asked.policy].note_moves(asked, moves)
                finished += [(asked.policy, trajectory) for trajectory in full]
        clock.begin("environment")
        now = games.step(answers)
        clock.begin("other")
        for result in now.results:
            if all(map(math.isfinite, result.returns.values())):
                figures = {**_figures(result, spec.spaces), **lineup.figures(result)}
                episodes.append((statistics.fmean(result.returns.values()), figures))
        is_recorded = has_moved & (lineup.players == CURRENT)
        now.outcomes = [each for each in now.outcomes if is_recorded[each.seat]]
        with np.errstate(all="ignore"):  # whatever the environment set. The learner checks values
            for outcome in now.outcomes:
                full = recorders[outcome.policy].note_outcome(outcome)
                finished += [(outcome.policy, trajectory) for trajectory in full]
        for game in (*(result.game for result in now.results), *now.failed):
            lineup.begin(game)
            has_moved[lineup.seats_of(game)] = False
        if len(finished) < min(_SENT_TOGETHER, spec.actor.envs):
            yield now, None
        else:
            yield now, finished
            finished = []


def _figures(result: Result, spaces: Spaces) -> Figures:
    info = {f"info/{name}": value for name, value in result.info.items()}
    returns = returns_by_policy(result.returns, spaces)
    return {LENGTH: result.length, **{POLICY_RETURN + k: v for k, v in returns.items()}, **info}
