"""An agent sees a rank's batch as `Trajectories` on its device, and indexes them with `Steps`."""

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
from .fields import Piece, burn_in_name, final_name
from .spec import RunSpec


class Steps(NamedTuple):
    """Steps are an index into a batch: if `tensor` is (B, T), `tensor[steps]` is (n, length).

    They are either n single steps, with a length of 1, or n whole trajectories, with a length of T.
    """

    rows: Tensor
    """The rows, (n, 1), index the trajectories."""
    times: Tensor
    """The times, (n, length), index the steps within them."""

    def select(self, *tensors: Tensor) -> list[Tensor]:
        """Returns `tensor[steps]` for each (B, T, ...) tensor. For large steps, this is quicker."""
        flat = torch.add(self.times, self.rows, alpha=tensors[0].shape[1])
        return [_take_rows(tensor.flatten(0, 1), flat) for tensor in tensors]

    def chunks(self, max_steps: int) -> list["Steps"]:
        """Splits the steps into even parts of at most `max_steps`, but never cuts a trajectory."""
        count = math.ceil(len(self.rows) / max(1, max_steps // self.times.shape[1]))
        if count == 1:
            return [self]
        parts = zip(self.rows.tensor_split(count), self.times.tensor_split(count), strict=True)
        return [Steps(*part) for part in parts]

    def with_successor(self) -> "Steps":
        """Returns the steps and the one after them, (n, length + 1), to index observations with."""
        return Steps(self.rows, torch.cat((self.times, self.times[:, -1:] + 1), 1))


def _take_rows(tensor: Tensor, index: Tensor) -> Tensor:
    """Returns `tensor[index]`, by a quicker kernel."""
    return tensor.index_select(0, index.flatten()).view(*index.shape, *tensor.shape[1:])


def whole_trajectory_steps(rows: Tensor, length: int) -> Steps:
    """Returns all the steps of the trajectories in `rows`."""
    return Steps(rows[:, None], torch.arange(length, device=rows.device).expand(len(rows), -1))


class Transitions(NamedTuple):
    """Transitions are N single steps. Each tensor is (N, ...)."""

    observations: Tensors
    actions: Tensors
    rewards: Tensor
    terminated: Tensor
    next_observations: Tensors
    """At an episode's end this is its last observation. Do not bootstrap from a terminal one."""


class BatchSlice(NamedTuple):
    """A slice locates a rank's batch in the batch of all ranks, counted in trajectories."""

    offset: int
    size: int
    """The size is 0 for a rank that had no data, and runs the update on a placeholder."""
    total: int
    length: int


class _Index(NamedTuple):
    """These indices are computed on the host, so that an update never waits for the device."""

    stack_slots: Tensor
    """The slots, (B, T + 1, frames), are the rows of the frames in each stack."""
    has_final: Tensor
    """This flag, (B, T), is true where an episode ended and its last observation was recorded."""
    final_slots: Tensor
    """The slots, (B, T), are such a step's row among the last observations, and otherwise 0."""
    truncations: Steps
    truncation_slots: Tensor
    """The slots, (B, T), are a truncated step's index in `truncations`, and otherwise 0."""
    max_starts: int
    """At most this many episodes start in any one trajectory."""


@dataclass(eq=False)
class Trajectories:
    """A batch holds B trajectories of T steps. Each tensor is (B, T, ...) unless it says otherwise.

    A trajectory may cross the ends of episodes. Read its observations with `observations`,
    `next_observations` or `transitions`, which stack the frames and respect those ends.
    """

    actions: Tensors
    """The actions are keyed by the name of their head."""
    log_probs: Tensor
    """The log-probabilities are those of the behaviour policy: the weights that acted."""
    values: Tensor | None
    next_values: Tensor | None
    """Both values are the behaviour policy's if `algorithm.correction` is `adaptive`, else None."""
    rewards: Tensor
    """The rewards are already scaled if `algorithm.normalize_rewards` is set."""
    terminated: Tensor
    truncated: Tensor
    starts: Tensor
    """This flag, (B, T + 1), is true where the step before ended an episode."""
    real: Tensor | None
    """With a dataset, this flag is false for padding and repeats, which optimiser steps ignore."""
    overridden: Tensor
    """This flag is true where an outside simulator applied another action than the policy's.

    From a buffer, `actions` then holds the applied one. From a queue it holds the policy's own,
    which earns no credit for what followed: give such a step no policy gradient.
    """
    demonstrated: Tensor | None
    """With `demonstrations`, this flag is true where a demonstrator chose the action."""
    priorities: Tensor
    """An agent writes new priorities, (B,), here for a prioritized table. NaN keeps the old one."""
    fields: Tensors
    """The fields are all those that `agents.fields` lists, including the policy's extras."""
    least_frequency: float
    """The rarest of these trajectories is sampled this often, where 1 is the table's mean."""
    parts: dict[str, Part]
    index: _Index
    place: BatchSlice
    lag: float = 0.0
    """The policy lag is the mean age, in updates, of the weights that acted."""

    def __len__(self) -> int:
        return len(self.rewards)

    def all_steps(self) -> Steps:
        """Returns the (B, T) steps of the whole batch."""
        return whole_trajectory_steps(
            torch.arange(len(self), device=self.rewards.device), self.rewards.shape[1]
        )

    def observations(self, steps: Steps) -> Tensors:
        """Returns what the policy saw, as (n, length, ...), with frames stacked and with masks."""
        return {name: self.observation(name, steps) for name in self.parts}

    def observation(self, name: str, steps: Steps) -> Tensor:
        if self.parts[name].kind == "mask" or self.index.stack_slots.shape[2] == 1:
            return steps.select(self.fields[name])[0]
        (slots,) = steps.select(self.index.stack_slots)
        return torch.cat(_take_rows(self.fields[name].flatten(0, 1), slots).unbind(2), -1)

    def next_observations(self, steps: Steps) -> Tensors:
        """Returns the next observations, (n, length, ...). They have masks only from a buffer."""
        names = [name for name in self.parts if final_name(name) in self.fields]
        return {name: self.next_observation(name, steps) for name in names}

    def next_observation(self, name: str, steps: Steps) -> Tensor:
        """Returns one part of the next observations. An episode's last step gets its final one."""
        successors = self.observation(name, Steps(steps.rows, steps.times + 1))
        if not len(all_finals := self.fields[final_name(name)]):
            return successors
        final = all_finals[self.index.final_slots[steps]]
        if final.shape != successors.shape:  # shift the final frame into that step's stack
            final = torch.cat((self.observation(name, steps)[..., final.shape[-1] :], final), -1)
        has_final = self.index.has_final[steps]
        return final.where(has_final.view(*has_final.shape, *[1] * (final.ndim - 2)), successors)

    def burn_in_observations(self, steps: Steps) -> Tensors:
        """Returns the observations before these trajectories, (n, `actor.burn_in`, ...), stacked.

        In each row, the number in the field `burn_in_steps` are real, and padding follows them.
        """
        observations = {}
        depth = self.index.stack_slots.shape[2]
        for name in (name for name, part in self.parts.items() if part.kind != "mask"):
            frames = self.fields[burn_in_name(name)][steps.rows[:, 0]]
            observations[name] = torch.cat(frames.unfold(1, depth, 1).unbind(-1), -1)
        return observations

    def truncations_among(self, steps: Steps) -> tuple[Steps, Tensor] | None:
        """Returns single steps that include all the truncated ones of `steps`, and an index.

        The index, (n, length), is each truncated step's place among them, and filler elsewhere. The
        result is None if the batch has no truncation.
        """
        rows, times = self.index.truncations
        if not len(rows):
            return None
        slots = self.index.truncation_slots[steps]
        if slots.is_cpu:
            wanted, slots = torch.unique(slots, return_inverse=True)
        else:  # `unique` would wait for the GPU, and cuDNN retunes for each new batch size
            power_of_two = 1 << (len(rows) - 1).bit_length()
            wanted = torch.arange(power_of_two, device=rows.device) % len(rows)
        return Steps(rows[wanted], times[wanted]), slots

    def transitions(self, steps: Steps) -> Transitions:
        """Returns the steps as N = n x length transitions, for one-step losses."""
        return Transitions(
            observations=flatten_steps(self.observations(steps)),
            actions=flatten_steps({name: taken[steps] for name, taken in self.actions.items()}),
            rewards=self.rewards[steps].flatten(),
            terminated=self.terminated[steps].flatten(),
            next_observations=flatten_steps(self.next_observations(steps)),
        )


def flatten_steps(tensors: Tensors) -> Tensors:
    """Reshapes each tensor from (n, length, ...) to (N, ...)."""
    return {name: values.flatten(0, 1) for name, values in tensors.items()}


def to_device(arrays: dict[str, Array], spec: RunSpec, device: torch.device) -> Trajectories:
    """Uploads a batch's arrays, and builds the indices with which observations are read."""

    def upload(array: Array) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if tensor.dtype == torch.float64:
            tensor = tensor.to(widest_float(device))
        if device.type != "cuda":
            return tensor.to(device)
        tensor = tensor.pin_memory().to(device, non_blocking=True)
        tensor.record_stream(torch.cuda.default_stream(device))  # the copy may use another one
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
    demonstrated = None
    if spec.has_demonstrations:
        demonstrated = fields.get("demonstrated", torch.zeros_like(fields["truncated"]))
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
        demonstrated=demonstrated,
        overridden=fields.get("overridden", torch.zeros_like(fields["truncated"])),
        priorities=upload(np.full(len(starts), np.nan, np.float32)),
        fields=fields,
        least_frequency=float(np.min(arrays.get("frequency", 1))),
        parts=spec.spaces.observations,
        place=BatchSlice(0, len(starts), len(starts), spec.actor.unroll),
        index=_Index(
            stack_slots=upload(_stack_slots(starts, spec.env.frame_stack)),
            has_final=upload(has_final),
            final_slots=upload(_number_true_entries(has_final)),
            truncation_slots=upload(_number_true_entries(truncated)),
            truncations=Steps(*(upload(axis[:, None]) for axis in np.nonzero(truncated))),
            max_starts=int(starts.sum(1).max()),
        ),
    )


def _number_true_entries(flags: Array) -> Array:
    """Numbers the true entries from 0, row by row. The others get 0."""
    return np.asarray((np.cumsum(flags).reshape(flags.shape) - 1) * flags)


def _stack_slots(starts: Array, frames: int) -> Array:
    """Returns the rows of each stack's frames, (B, T + 1, frames). No stack spans two episodes."""
    count, length = starts.shape
    newest = np.arange(length) + frames - 1
    oldest_allowed = np.maximum.accumulate(starts * newest, axis=1)
    slots = np.maximum(newest[:, None] + np.arange(1 - frames, 1), oldest_allowed[..., None])
    return np.asarray(slots + np.arange(count)[:, None, None] * (length + frames - 1))
