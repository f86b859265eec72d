"""Runs a policy for seats that move at different times, keeping each one's stack and state."""

from typing import NamedTuple

import numpy as np

from ..core.codec import Array
from ..envs.games.rounds import Asked
from .inference import Arrays, Inference
from .runner import PolicyRunner
from .spec import RunSpec


class Moves(NamedTuple):
    """With a row for each seat that was asked."""

    seen: Arrays
    """With frames stacked."""
    state: Array | None
    """Recurrent, before the move."""
    actions: Arrays
    records: Arrays
    version: int


class SeatRunner:
    def __init__(self, spec: RunSpec, seats: int, exploration: Arrays | None = None) -> None:
        """`spec` is that of one policy."""
        self._spec = spec
        self._exploration = exploration or {}
        frames = spec.env.frame_stack
        self._stacks = {
            name: np.zeros((seats, *part.stacked(frames).shape), part.dtype)
            for name, part in spec.spaces.observations.items()
            if part.kind != "mask" and frames > 1
        }
        self._states = np.zeros((seats, spec.network.state_size), np.float32)

    def act(self, inference: Inference, asked: Asked, greedy: bool = False) -> Moves:
        """A seat must keep one `inference`, but for new weights, until its episode ends."""
        seats = asked.seats
        exploration = {name: rows[seats] for name, rows in self._exploration.items()}
        runner = PolicyRunner(inference, self._spec, len(seats), exploration)
        runner.observations = {name: stack[seats] for name, stack in self._stacks.items()}
        if runner.state is not None:
            runner.state = self._states[seats]
        runner.observe(asked.observations, asked.starts)
        before = runner.state
        actions, records = runner.act(greedy)
        for name in self._stacks.keys() & runner.observations.keys():
            self._stacks[name][seats] = runner.observations[name]
        if runner.state is not None:
            self._states[seats] = runner.state
        return Moves(runner.observations, before, actions, records, runner.version)
