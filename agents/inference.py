"""Runs a policy for the rows of some environments, in this process or in another.

This module imports no torch, so that an actor with central inference needs none.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..core.codec import Array
from ..envs.arrays import is_tensor, join_last_axis, like, push_frame
from ..envs.rows import Arrays, select
from .config import Extra
from .spec import RunSpec

CURRENT = -1
"""Stands for the newest weights, where a past version in self-play's pool has its number."""


class ActingSettings(NamedTuple):
    """What an actor needs to know of a policy before its first step."""

    exploration: Arrays
    """Inputs with one row for each copy, which the policy gets among its observations."""
    reported: range
    """The copies whose returns tell how good the policy is."""
    extras: dict[str, Extra]
    """What trajectories hold besides the usual fields."""


class Answer(NamedTuple):
    """What a policy chose, with one entry for each row."""

    actions: Arrays
    records: Arrays
    """`log_prob`, and the policy's extras."""
    state: Array | None
    """The recurrent state after these observations."""
    version: int
    """The version of the weights that chose, or the number of the pool's member that did."""


class Inference(Protocol):
    """One policy with one set of weights. It holds nothing of an episode, so it can be shared."""

    def acting_settings(self, copies: int, ticket: int) -> ActingSettings: ...

    def act(self, observations: Arrays, state: Array | None, greedy: bool) -> Answer: ...

    def priorities(self, trajectories: Arrays) -> Array | None: ...


class Policies(Protocol):
    """All the policies of a run: their newest weights, and past ones for self-play."""

    offered: int
    """The number of the pool's member that new games should be played against."""

    def get(self, policy: str, member: int = CURRENT) -> Inference: ...

    def load(self, tensors: dict[str, Any], version: int) -> None: ...


class Moves(NamedTuple):
    """What a policy saw and chose for some rows."""

    observations: Arrays
    """The observations, with their frames stacked."""
    state: Array | None
    """The recurrent state before these observations."""
    answer: Answer


class PolicyRunner:
    """Keeps each row's frame stack and recurrent state from one action to the next."""

    def __init__(
        self, inference: Inference, spec: RunSpec, rows: int, exploration: Mapping[str, Array] = {}
    ) -> None:
        """Prepares ids from 0 to `rows`. `spec` is that of one policy."""
        self.inference = inference
        self.rows = rows
        self._spec = spec
        self._exploration = dict(exploration)
        self._frames = spec.env.frame_stack
        self._stacks = {
            name: np.zeros((rows, *part.stacked(self._frames).shape), part.dtype)
            for name, part in spec.spaces.observations.items()
            if part.kind != "mask" and self._frames > 1
        }
        size = spec.network.state_size
        self._states = np.zeros((rows, size), np.float32) if size else None
        self._is_at_start = np.ones(rows, np.bool_)

    def with_inference(self, inference: Inference) -> "PolicyRunner":
        """Returns a runner for the same rows and exploration, with other weights."""
        return PolicyRunner(inference, self._spec, self.rows, self._exploration)

    def explore(self, ids: Array, settings: Arrays) -> None:
        """Gives the rows other exploration settings, which have one entry for each id."""
        for name, values in settings.items():
            self._exploration[name][ids] = values

    def act(self, ids: Array, frames: Arrays, greedy: bool = False) -> Moves:
        """Chooses the rows' next actions, given their newest observations."""
        observations, state = self._inputs(ids, frames)
        answer = self.inference.act(observations | select(self._exploration, ids), state, greedy)
        self._is_at_start[ids] = False
        for name in self._stacks.keys() & observations.keys():
            self._stacks[name][ids] = observations[name]
        if self._states is not None:
            self._states[ids] = answer.state
        return Moves(observations, state, answer)

    def end_episodes(self, ids: Array) -> None:
        """Gives the rows a blank state, and at their next action a stack of its first frame."""
        self._is_at_start[ids] = True
        if self._states is not None:
            self._states[ids] = 0

    def values_of(self, ids: Array, frames: Arrays) -> Array:
        """Returns the policy's `value` if the rows went on with these frames, changing nothing."""
        observations, state = self._inputs(ids, frames)
        inputs = observations | select(self._exploration, ids)
        return self.inference.act(inputs, state, True).records["value"]

    def _inputs(self, ids: Array, frames: Arrays) -> tuple[Arrays, Array | None]:
        observations = dict(frames)
        for name in self._stacks.keys() & frames.keys():  # acting needs none of the critic's parts
            if is_tensor(frames[name]):  # the stacks join a simulator's tensors on their device
                self._stacks[name] = like(self._stacks[name], frames[name])
            frame = like(frames[name], self._stacks[name])
            stack = push_frame(self._stacks[name][ids], frame)
            starts = self._is_at_start[ids]
            stack[starts] = join_last_axis([frame[starts]] * self._frames)
            observations[name] = stack
        return observations, None if self._states is None else self._states[ids]
