"""A rank's batch as an agent sees it: trajectories on the device."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.codec import Array
from ..core.spaces import Part
from ..nets.devices import widest_float
from ..nets.tensors import Tensors
from .fields import Piece, final_name
from .spec import RunSpec


class Steps(NamedTuple):
    """Some steps of a batch: `tensor[steps]` takes them, as (n, length), from a (B, T) tensor.

    They are either single steps, with a length of 1, or whole trajectories.
    """

    rows: Tensor
    """(n, 1)"""
    times: Tensor
    """(n, length)"""

    def chunks(self, most_steps: int) -> list["Steps"]:
        """Even parts. A trajectory is never cut."""
        count = math.ceil(len(self.rows) / max(1, most_steps // self.times.shape[1]))
        parts = zip(self.rows.tensor_split(count), self.times.tensor_split(count), strict=True)
        return [Steps(*part) for part in parts]


def whole(rows: Tensor, length: int) -> Steps:
    return Steps(rows[:, None], torch.arange(length, device=rows.device).expand(len(rows), -1))


class Transitions(NamedTuple):
    """Single steps, each tensor as (N, ...)."""

    observations: Tensors
    actions: Tensors
    rewards: Tensor
    terminated: Tensor
    next_observations: Tensors
    """At an episode's end, its own last observation. Do not bootstrap from a terminal one."""


class BatchSlice(NamedTuple):
    """Where a rank's batch lies in the batch of all ranks, in trajectories."""

    offset: int
    size: int
    """0 for a rank that had no data, and went through the update with a placeholder."""
    total: int
    length: int


class _Index(NamedTuple):
    """Where things are, worked out on the host so that an update never waits for the device."""

    stack_slots: Tensor
    """(B, T + 1, frames): the rows of each stack's frames."""
    has_final: Tensor
    """(B, T): true for the steps whose episode's last observation was recorded."""
    final_slots: Tensor
    """(B, T): such a step's row among the last observations, and otherwise 0."""
    truncations: Steps
    truncation_slots: Tensor
    """(B, T): a truncated step's place in `truncations`, and otherwise 0."""
    max_starts: int
    """Of episodes, in any one trajectory."""


@dataclass(eq=False)
class Trajectories:
    """B trajectories of T steps. Each tensor is (B, T, ...) unless it says otherwise."""

    actions: Tensors
    """By head."""
    log_probs: Tensor
    """Of those actions, under the weights that chose them."""
    values: Tensor | None
    next_values: Tensor | None
    """Under those weights too, if `algorithm.correction` is `adaptive`."""
    rewards: Tensor
    """Scaled, if `algorithm.normalize_rewards` is set."""
    terminated: Tensor
    truncated: Tensor
    starts: Tensor
    """(B, T + 1): true where the step before ended an episode."""
    real: Tensor | None
    """From a dataset: false for padding and repeats, which a step of the optimiser leaves out."""
    priorities: Tensor
    """(B,). What is written here goes to a prioritized table. NaN leaves one as it is."""
    fields: Tensors
    """All that `agents.fields` lists, the policy's extras among them."""
    least_frequency: float
    """How often the rarest of these trajectories is drawn, where 1 is the table's mean."""
    parts: dict[str, Part]
    index: _Index
    place: BatchSlice
    lag: float = 0.0
    """How many updates old the weights that acted are, on average."""

    def __len__(self) -> int:
        return len(self.rewards)

    def all_steps(self) -> Steps:
        return whole(torch.arange(len(self), device=self.rewards.device), self.rewards.shape[1])

    def observations(self, steps: Steps) -> Tensors:
        """What the actor's network saw, as (n, length, ...)."""
        return {name: self.observation(name, steps) for name in self.parts}

    def observation(self, name: str, steps: Steps) -> Tensor:
        if self.parts[name].kind == "mask":
            return self.fields[name][steps]
        slots = self.index.stack_slots[steps]
        frames = self.fields[name].flatten(0, 1).index_select(0, slots.flatten())
        frames = frames.view(*slots.shape, *frames.shape[1:])
        return torch.cat(frames.unbind(2), -1) if slots.shape[2] > 1 else frames[:, :, 0]

    def next_observations(self, steps: Steps) -> Tensors:
        """What followed each step. It has masks only if the batch comes from a buffer."""
        names = [name for name in self.parts if final_name(name) in self.fields]
        return {name: self.next_observation(name, steps) for name in names}

    def next_observation(self, name: str, steps: Steps) -> Tensor:
        """Returns what followed each step. At an episode's end, that is its last observation."""
        following = self.observation(name, Steps(steps.rows, steps.times + 1))
        if not len(finals := self.fields[final_name(name)]):
            return following
        last = finals[self.index.final_slots[steps]]
        if last.shape != following.shape:  # that step's stack, moved on by a frame
            last = torch.cat((self.observation(name, steps)[..., last.shape[-1] :], last), -1)
        is_last = self.index.has_final[steps]
        return last.where(is_last.view(*is_last.shape, *[1] * (last.ndim - 2)), following)

    def transitions(self, steps: Steps) -> Transitions:
        return Transitions(
            observations=flatten_steps(self.observations(steps)),
            actions=flatten_steps({name: taken[steps] for name, taken in self.actions.items()}),
            rewards=self.rewards[steps].flatten(),
            terminated=self.terminated[steps].flatten(),
            next_observations=flatten_steps(self.next_observations(steps)),
        )


def flatten_steps(tensors: Tensors) -> Tensors:
    """(n, length, ...) to (N, ...)."""
    return {name: values.flatten(0, 1) for name, values in tensors.items()}


def to_device(arrays: dict[str, Array], spec: RunSpec, device: torch.device) -> Trajectories:
    def upload(array: Array) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if tensor.dtype == torch.float64:
            tensor = tensor.to(widest_float(device))
        if device.type != "cuda":
            return tensor.to(device)
        tensor = tensor.pin_memory().to(device, non_blocking=True)
        tensor.record_stream(torch.cuda.default_stream(device))  # it may be copied on another
        return tensor

    truncated = arrays["truncated"]
    ended = arrays["terminated"] | truncated
    has_final = arrays.get("has_final", ended)
    fields = {name: upload(array) for name, array in arrays.items() if name != "has_final"}
    starts = np.pad(ended, ((0, 0), (1, 0)))
    real = None
    if spec.dataset:
        lengths = arrays["piece"][:, 0, Piece._fields.index("steps")]
        real = upload(np.arange(spec.actor.unroll) < lengths[:, None])
    return Trajectories(
        actions={name: fields[name] for name in spec.spaces.actions},
        log_probs=fields["log_prob"],
        values=fields.get("value"),
        next_values=fields.get("next_value"),
        rewards=fields["reward"],
        terminated=fields["terminated"],
        truncated=fields["truncated"],
        starts=upload(starts),
        real=real,
        priorities=upload(np.full(len(starts), np.nan, np.float32)),
        fields=fields,
        least_frequency=float(np.min(arrays.get("frequency", 1))),
        parts=spec.spaces.observations,
        place=BatchSlice(0, len(starts), len(starts), spec.actor.unroll),
        index=_Index(
            stack_slots=upload(_stack_slots(starts, spec.env.frame_stack)),
            has_final=upload(has_final),
            final_slots=upload(_places(has_final)),
            truncation_slots=upload(_places(truncated)),
            truncations=Steps(*(upload(axis[:, None]) for axis in np.nonzero(truncated))),
            max_starts=int(starts.sum(1).max()),
        ),
    )


def _places(flags: Array) -> Array:
    """Numbers the true entries from 0, row by row. The others get 0."""
    return np.asarray((np.cumsum(flags).reshape(flags.shape) - 1) * flags)


def _stack_slots(starts: Array, frames: int) -> Array:
    """(B, T + 1, frames): where each stack's frames are. None is from an earlier episode."""
    count, length = starts.shape
    newest = np.arange(length) + frames - 1
    oldest_allowed = np.maximum.accumulate(starts * newest, axis=1)
    slots = np.maximum(newest[:, None] + np.arange(1 - frames, 1), oldest_allowed[..., None])
    return np.asarray(slots + np.arange(count)[:, None, None] * (length + frames - 1))
