"""Checks a batch from replay, keeps the trajectories that can be trained on, and uploads them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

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

log = logging.getLogger(__name__)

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


class Validator:
    """A validator drops trajectories that are non-finite, or foreign (from another run)."""

    def __init__(self, spec: RunSpec, max_non_finite: int) -> None:
        """Takes the number of non-finite trajectories in a row at which `validate` raises."""
        self._counts = np.zeros(2, np.int64)
        self._counts_taken = np.zeros(2, np.int64)
        self._run_tag = spec.tag
        self._fields = _fields_of(spec)
        self._final_field = final_name(next(iter(spec.spaces.observations)))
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
        self.kept = keep = data["run"][:, 0] == self._run_tag
        self._counts[_FOREIGN] += (~keep).sum()
        if not keep.any():
            return None
        for name in self._fields:
            if data[name].dtype.kind == "f":
                bad = keep & ~np.isfinite(data[name]).all(tuple(range(1, data[name].ndim)))
                for row in np.flatnonzero(bad):
                    self._note_non_finite(name, data["actor"][row, : batch.lengths["actor"][row]])
                keep &= ~bad
        if not keep.any():
            return None
        self._non_finite_in_a_row = 0
        return self._select(batch, keep)

    def _select(self, batch: Batch, keep: Array) -> HostBatch:
        host = HostBatch({}, {})
        for name, (_, length, _) in self._fields.items():
            values = batch.data[name]
            if length:
                host.fixed[name] = (values if keep.all() else values[keep])[:, :length]
            else:
                is_real = np.arange(values.shape[1]) < batch.lengths[name][:, None]
                host.ragged[name] = values[is_real & keep[:, None]]
        for row in np.flatnonzero(keep & (batch.lengths["episode_return"] > 0)):
            returns, actor = (
                batch.data[name][row, : batch.lengths[name][row]]
                for name in ("episode_return", "actor")
            )
            host.episodes += unpack_episodes(int(batch.data["stage"][row, 0]), returns, actor)
        truncated = host.fixed["truncated"]
        ended = truncated | host.fixed["terminated"]
        # A stored buffer may hold trajectories with last observations only for their truncations.
        has_all_finals = batch.lengths[self._final_field][keep] == ended.sum(1)
        host.fixed["has_final"] = np.where(has_all_finals[:, None], ended, truncated)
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
