"""Keeps the steps that precede each row's next trajectory, for a recurrent core's burn-in."""

import numpy as np

from ..agents.fields import burn_in_fields, burn_in_name
from ..agents.inference import Moves
from ..agents.spec import RunSpec
from ..core.codec import Array
from ..envs.arrays import to_numpy
from ..envs.rows import Arrays, select


class BurnInRecorder:
    """Records the last `actor.burn_in` observations of a trajectory, and hands them to the next.

    It forgets a row's steps when its episode ends, since the recurrent state does too.
    """

    def __init__(self, spec: RunSpec, rows: int) -> None:
        self._first_time = spec.actor.unroll - spec.actor.burn_in
        self._frames = spec.env.frame_stack
        self._columns = {
            name: np.zeros((rows, field.rows or 0, *field.shape), field.dtype)
            for name, field in burn_in_fields(spec).items()
        }
        self._counts = self._columns[burn_in_name("steps")][:, 0]

    def add_moves(self, ids: Array, times: Array, moves: Moves, trajectories: Arrays) -> None:
        """Records what the rows saw, and gives those that begin a trajectory their earlier steps.

        Args:
            ids: the rows that moved.
            times: the index of each row's present step in its trajectory.
            moves: what the policy saw and chose.
            trajectories: the columns, (row, time, ...), of the trajectories being recorded.
        """
        if len(beginning := ids[times == 0]):
            for name, column in self._columns.items():
                trajectories[name][beginning] = column[beginning]
            self.forget(beginning)
        if (are_kept := times >= self._first_time).any():
            assert moves.state is not None
            self._keep(ids[are_kept], select(moves.observations, are_kept), moves.state[are_kept])

    def forget(self, ids: Array) -> None:
        for column in self._columns.values():
            column[ids] = 0

    def _keep(self, ids: Array, stacks: Arrays, states: Array) -> None:
        counts = self._counts[ids]
        self._columns[burn_in_name("memory")][ids[counts == 0], 0] = states[counts == 0]
        # Stacks overlap, so writing each whole also stores the frames before the first step.
        times = counts[:, None] + np.arange(self._frames)
        for name, stack in stacks.items():
            if (column := self._columns.get(burn_in_name(name))) is not None:
                frames = np.split(to_numpy(stack), self._frames, -1)
                column[ids[:, None], times] = np.stack(frames, 1)
        self._counts[ids] += 1
