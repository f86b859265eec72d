"""A rank's share of a batch, on its device."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.codec import Array
from ..learner.data.validator import HostBatch
from ..nets.inputs import Tensors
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


def whole(rows: Tensor, length: int) -> Steps:
    return Steps(rows[:, None], torch.arange(length, device=rows.device).expand(len(rows), -1))


@dataclass(eq=False)
class Trajectories:
    """B trajectories of T steps. Each public tensor is (B, T, ...)."""

    actions: Tensors
    """By head."""
    log_probs: Tensor
    """Of those actions, under the weights that chose them."""
    values: Tensor | None
    next_values: Tensor | None
    """Under those weights too, if `algorithm.correction` is `adaptive` and they are recent."""
    rewards: Tensor
    """Scaled, if `algorithm.normalize_rewards` is set."""
    terminated: Tensor
    truncated: Tensor
    real: Tensor | None
    """From a dataset: false for padding and repeats, which `fit` leaves out."""
    priorities: Tensor
    """(B,). What is written here goes to a prioritized table. NaN leaves one as it is."""
    _fields: Tensors
    _rarest: float
    """The least `frequency`: how often a trajectory is drawn, where 1 is the mean."""
    _stacked: list[str]
    _masks: list[str]

    def __len__(self) -> int:
        return len(self.rewards)

    def observations(self, steps: Steps) -> Tensors:
        """What the actor's network saw, as (n, length, ...). Time T is where the next began."""
        masks = {name: self._fields[name][steps] for name in self._masks}
        return {name: self._stack(name, steps) for name in self._stacked} | masks

    def _next_masks(self, steps: Steps) -> Tensors:
        """Of what follows each step. After a truncation, that is the episode's own last mask."""
        masks, truncated = {}, self.truncated[steps][..., None]
        for name in self._masks:
            masks[name] = self._fields[name][steps.rows, steps.times + 1]
            if len(last := self._fields[final_name(name)]):
                masks[name] = last[self._fields["final_slots"][steps]].where(truncated, masks[name])
        return masks

    def _everything(self) -> Steps:
        return whole(torch.arange(len(self), device=self.rewards.device), self.rewards.shape[1])

    def _stack(self, name: str, steps: Steps) -> Tensor:
        slots = self._fields["stack_slots"][steps]
        frames = self._fields[name].flatten(0, 1).index_select(0, slots.flatten())
        frames = frames.view(*slots.shape, *frames.shape[1:])
        return torch.cat(frames.unbind(2), -1) if slots.shape[2] > 1 else frames[:, :, 0]

    def _final_observations(self) -> Tensors:
        """One for each truncated step, in row order: that step's stack, moved on by a frame."""
        rows, times = self._fields["truncations"][..., None]
        before, found = self.observations(Steps(rows, times)), {}
        for name in self._stacked:
            last = self._fields[final_name(name)]
            found[name] = torch.cat((before[name][:, 0, ..., last.shape[-1] :], last), -1)
        return found


def to_device(rows: HostBatch, spec: RunSpec, device: torch.device) -> Trajectories:
    """Whatever depends on the data's values is worked out here, so the update never waits."""
    arrays, frames = rows.fixed | rows.varying, spec.env.frame_stack
    truncated = arrays["truncated"]
    arrays["starts"] = starts = np.pad(arrays["terminated"] | truncated, ((0, 0), (1, 0)))
    arrays["truncations"] = np.stack(np.nonzero(truncated))
    arrays["final_slots"] = (np.cumsum(truncated).reshape(truncated.shape) - 1) * truncated
    arrays["stack_slots"] = _stack_slots(starts, frames)
    if spec.dataset:
        lengths = arrays["piece"][:, 0, Piece._fields.index("steps")]
        arrays["real"] = np.arange(spec.actor.unroll) < lengths[:, None]
    fields = {name: _upload(array, device) for name, array in arrays.items()}
    parts = spec.spaces.observations
    return Trajectories(
        actions={name: fields[name] for name in spec.spaces.actions},
        log_probs=fields["log_prob"],
        values=fields.get("value"),
        next_values=fields.get("next_value"),
        rewards=fields["reward"],
        terminated=fields["terminated"],
        truncated=fields["truncated"],
        real=fields.get("real"),
        priorities=torch.full((len(rows),), torch.nan, device=device),
        _fields=fields,
        _rarest=float(np.min(arrays.get("frequency", 1))),
        _stacked=[name for name, part in parts.items() if part.kind != "mask"],
        _masks=[name for name, part in parts.items() if part.kind == "mask"],
    )


def _stack_slots(starts: Array, frames: int) -> Array:
    """(B, T + 1, frames): where each stack's frames are. None is from an earlier episode."""
    count, length = starts.shape
    newest = np.arange(length) + frames - 1
    oldest_allowed = np.maximum.accumulate(starts * newest, axis=1)
    slots = np.maximum(newest[:, None] + np.arange(1 - frames, 1), oldest_allowed[..., None])
    return np.asarray(slots + np.arange(count)[:, None, None] * (length + frames - 1))


def _upload(array: Array, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
