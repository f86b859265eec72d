"""Checks a batch from replay, keeps the trajectories that can be trained on, and uploads them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ..agents.agent import agent_config
from ..agents.fields import (
    EndedEpisode,
    FieldSpec,
    Piece,
    final_name,
    trajectory_fields,
    unpack_episodes,
)
from ..agents.spec import RunSpec
from ..agents.trajectories import Trajectories, to_device
from ..client.results import Batch
from ..core.codec import Array
from ..core.errors import HeadraceError
from ..envs.rows import select

log = logging.getLogger(__name__)

NO_KEY = -1
"""A demonstration has this key in a batch, since it gets no new priority."""

_NON_FINITE = 0
_FOREIGN = 1


@dataclass
class HostBatch:
    """A host batch holds trajectories in host memory, before they go to the device."""

    fixed: dict[str, Array]
    """The fields of fixed length have the shape (trajectories, time, ...)."""
    ragged: dict[str, Array]
    """The fields of varying length have the rows of all trajectories concatenated."""
    episodes: list[EndedEpisode] = field(default_factory=list)
    steps: int = 0
    """The batch adds this many environment steps to the run's count."""

    def __len__(self) -> int:
        return len(self.fixed["reward"])

    def select(self, keep: Array) -> "HostBatch":
        """Returns the trajectories for which `keep` is true, with their last observations."""
        finals = keep.repeat(self.fixed["has_final"].sum(1))
        ragged = {
            k: v[finals] if k.startswith(final_name("")) else v for k, v in self.ragged.items()
        }
        fixed = {name: values[keep] for name, values in self.fixed.items()}
        return HostBatch(fixed, ragged, self.episodes, self.steps)


def join(batches: Sequence[HostBatch]) -> HostBatch:
    if len(batches) == 1:
        return batches[0]
    return HostBatch(
        fixed={k: np.concatenate([b.fixed[k] for b in batches]) for k in batches[0].fixed},
        ragged={k: np.concatenate([b.ragged[k] for b in batches]) for k in batches[0].ragged},
        episodes=[episode for batch in batches for episode in batch.episodes],
        steps=sum(batch.steps for batch in batches),
    )


def _fields_of(spec: RunSpec) -> dict[str, FieldSpec]:
    return trajectory_fields(spec, agent_config(spec).extras(spec.spaces))


def placeholder(spec: RunSpec) -> HostBatch:
    """Returns one trajectory of zeros, so that a rank with no data can take part in an update."""
    host = HostBatch({}, {})
    for name, (dtype, length, shape) in _fields_of(spec).items():
        if length:
            host.fixed[name] = np.zeros((1, length, *shape), dtype)
        else:
            host.ragged[name] = np.zeros((0, *shape), dtype)
    return host


class _Ragged(NamedTuple):
    """A field of varying length has the rows of all trajectories, and each row's trajectory."""

    values: Array
    owners: Array


def _item_of(batch: Batch, name: str, item: int) -> Array:
    """Returns one item's field, without its padding."""
    return batch.data[name][item, : batch.lengths[name][item]]


class Validator:
    """A validator drops trajectories that are non-finite, or foreign (from another run)."""

    def __init__(self, spec: RunSpec, max_non_finite: int) -> None:
        """Takes the number of non-finite trajectories in a row at which `validate` raises."""
        self._counts = np.zeros(2, np.int64)
        self._counts_taken = np.zeros(2, np.int64)
        self._run_tag = spec.tag
        self._fields = _fields_of(spec)
        self._block = spec.block
        self._final_fields = [final_name(name) for name in spec.spaces.observations]
        self._max_non_finite = max_non_finite
        self._non_finite_in_a_row = 0
        self.kept = np.empty(0, np.bool_)
        """The mask is true for each valid trajectory of the last batch."""

    def take_counts(self) -> list[int]:
        """Returns the new non-finite and foreign counts. Another thread may call this."""
        before = self._counts_taken
        self._counts_taken = self._counts.copy()
        return [int(count) for count in self._counts_taken - before]

    def validate(self, batch: Batch) -> HostBatch | None:
        """Returns the batch's valid trajectories, or None if it has none."""
        data = batch.data
        if "run" not in data:
            raise HeadraceError("The table holds trajectories that no Headrace actor wrote.")
        # Weights from before a resume may be newer than the checkpoint, and of another stage.
        is_ours = data["run"][:, 0] == self._run_tag
        self._counts[_FOREIGN] += batch.lengths["run"][~is_ours].sum()
        self.kept = keep = is_ours.repeat(self._block)
        if not keep.any():
            return None
        fixed = self._split_blocks(data)
        ragged = self._join_ragged(batch, fixed, is_ours)
        for name in self._fields:
            values, owners = ragged.get(name) or (fixed[name], np.arange(len(keep)))
            if values.dtype.kind != "f" or np.isfinite(values).all():
                continue
            are_finite = np.isfinite(values).all(tuple(range(1, values.ndim)))
            for row in np.unique(owners[~are_finite & keep[owners]]):
                self._note_non_finite(name, _item_of(batch, "actor", row // self._block))
                keep[row] = False
        if not keep.any():
            return None
        self._non_finite_in_a_row = 0
        return self._select(batch, fixed, ragged, keep)

    def _split_blocks(self, data: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the fields of fixed length, with an entry for each trajectory of each block."""
        count = len(data["run"]) * self._block
        return {
            name: data[name][:, : self._block * length].reshape(count, length, *shape)
            for name, (_, length, shape) in self._fields.items()
            if length
        }

    def _join_ragged(
        self, batch: Batch, fixed: Mapping[str, Array], is_ours: Array
    ) -> dict[str, _Ragged]:
        """Returns the fields of varying length. A block's episodes go with its first trajectory."""
        ragged = {}
        for name in (name for name, own in self._fields.items() if not own.rows):
            lengths = batch.lengths[name] * is_ours
            is_real = np.arange(batch.data[name].shape[1]) < lengths[:, None]
            owners = self._block * np.arange(len(lengths)).repeat(lengths)
            if self._block > 1 and name in self._final_fields:
                ended = fixed["terminated"] | fixed["truncated"]
                owners = np.nonzero(ended & is_ours.repeat(self._block)[:, None])[0]
            ragged[name] = _Ragged(batch.data[name][is_real], owners)
        return ragged

    def _select(
        self, batch: Batch, fixed: dict[str, Array], ragged: Mapping[str, _Ragged], keep: Array
    ) -> HostBatch:
        host = HostBatch(
            fixed if keep.all() else select(fixed, keep),
            {name: values[keep[owners]] for name, (values, owners) in ragged.items()},
        )
        for item in np.flatnonzero(keep[:: self._block] & (batch.lengths["episode_return"] > 0)):
            returns, actor = (_item_of(batch, name, item) for name in ("episode_return", "actor"))
            host.episodes += unpack_episodes(int(batch.data["stage"][item, 0]), returns, actor)
        truncated = host.fixed["truncated"]
        ended = truncated | host.fixed["terminated"]
        # A stored buffer may hold trajectories with last observations only for their truncations.
        finals = np.bincount(ragged[self._final_fields[0]].owners, minlength=len(keep))[keep]
        host.fixed["has_final"] = np.where((finals == ended.sum(1))[:, None], ended, truncated)
        host.steps = host.fixed["reward"].size
        return host

    def _note_non_finite(self, name: str, actor_bytes: Array) -> None:
        actor = actor_bytes.tobytes().decode(errors="replace").partition("\n")[0]
        self._counts[_NON_FINITE] += 1
        self._non_finite_in_a_row += 1
        what = f"a non-finite {name!r} from actor {actor!r}"
        log.warning("Dropped a trajectory with %s.", what)
        if self._non_finite_in_a_row >= self._max_non_finite:
            raise HeadraceError(
                f"{self._non_finite_in_a_row:,} trajectories in a row were non-finite, the last "
                f"with {what}. Look for NaN or infinity in the environment's output."
            )


@dataclass
class RankBatch:
    """A rank batch is one rank's data for an update, with its trajectories on the device."""

    trajectories: Trajectories
    steps: int
    episodes: list[EndedEpisode]
    mean_version: float
    keys: Array | None
    """The replay keys are set only for trajectories that come from a buffer."""
    pieces: list[Piece]
    """The list says which piece of a dataset each trajectory is. It is empty with no dataset."""


def make_rank_batch(host: HostBatch, spec: RunSpec, device: torch.device) -> RankBatch:
    fixed = host.fixed
    return RankBatch(
        trajectories=to_device(fixed | host.ragged, spec, device),
        steps=host.steps,
        episodes=host.episodes,
        mean_version=float(fixed["policy_version"].mean()),
        keys=fixed.get("key"),
        pieces=[Piece(*row) for row in fixed["piece"][:, 0].tolist()] if spec.dataset else [],
    )
