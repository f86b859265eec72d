"""Records one policy's moves in games as trajectories, one for each seat.

A seat's trajectory holds only its own moves, so each is finished at a time of its own.
"""

import copy
import math

import numpy as np

from ..agents.config import Extra
from ..agents.fields import Figures, final_name
from ..agents.seats import Moves
from ..agents.spec import RunSpec
from ..envs.games.rounds import Asked, Outcome
from ..envs.vector import Arrays
from .unroll import Unroll


class SeatRecorder:
    def __init__(
        self,
        spec: RunSpec,
        actor: str,
        seats: int,
        extras: dict[str, Extra],
        episodes: list[tuple[float, Figures]],
    ) -> None:
        """The next trajectory to be finished takes along whatever is in `episodes`."""
        self._unroll = Unroll(spec, actor, seats, extras)
        self._parts = list(spec.spaces.observations)
        self._episodes = episodes
        self._times = np.zeros(seats, np.int64)
        """How many of each seat's moves have their outcome."""
        self._discounted = [0.0] * seats

    def note_moves(self, asked: Asked, moves: Moves) -> list[Arrays]:
        """Returns the trajectories that lacked only these observations."""
        unroll = self._unroll
        seats = asked.seats
        for name, frames in asked.observations.items():
            unroll.fields[name][seats, self._times[seats] - unroll.length - 1] = frames
        full = seats[self._times[seats] == unroll.length]
        finished = [self._take(seat) for seat in full.tolist()]
        times = self._times[seats]
        if (are_first := times == 0).any():
            seen = {name: stacks[are_first] for name, stacks in moves.seen.items()}
            state = None if moves.state is None else moves.state[are_first]
            unroll.begin(seats[are_first], seen, state)
        decided = moves.actions | moves.records
        unroll.check(decided, len(seats))
        for name in decided.keys() & unroll.fields.keys():
            unroll.fields[name][seats, times] = decided[name]
        unroll.fields["policy_version"][seats, times] = moves.version
        return finished

    def note_outcome(self, outcome: Outcome) -> list[Arrays]:
        """Returns a full trajectory whose episode is over, since the seat may not move again."""
        _, seat, reward, terminated, final = outcome
        unroll = self._unroll
        fields = unroll.fields
        at = (seat, self._times[seat])
        # One bad reward must spoil only its own trajectory.
        total = self._discounted[seat] * unroll.gamma + (reward if math.isfinite(reward) else 0)
        has_ended = terminated or final is not None
        self._discounted[seat] = 0 if has_ended else total
        fields["reward"][at] = reward
        fields["discounted_return"][at] = total
        fields["terminated"][at] = terminated
        fields["truncated"][at] = final is not None
        for name, frame in (final or {}).items():
            unroll.ragged[seat, final_name(name)].append(frame)
        self._times[seat] += 1
        if not has_ended or self._times[seat] < unroll.length:
            return []
        for name in self._parts:  # nothing is bootstrapped from this row
            fields[name][seat, -1] = fields[name][seat, -2]
        return [self._take(seat)]

    def _take(self, seat: int) -> Arrays:
        unroll = self._unroll
        for total, figures in self._episodes:
            unroll.ragged[seat, "episode_return"].append(np.array(total))
            unroll.figures[seat].append(figures)
        self._episodes.clear()
        trajectory = copy.deepcopy(unroll.trajectory(seat))
        unroll.forget(seat)
        self._times[seat] = 0
        return trajectory
