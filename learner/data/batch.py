"""A rank's part of a batch: its trajectories on the device, and what the host knows of them."""

from dataclasses import dataclass

import torch

from ...agents.fields import Piece
from ...agents.spec import RunSpec
from ...agents.trajectories import Trajectories, to_device
from ...core.codec import Array
from .validator import HostBatch


@dataclass
class RankBatch:
    trajectories: Trajectories
    steps: int
    returns: list[tuple[int, float]]
    mean_version: float
    keys: Array | None
    """In a buffer."""
    pieces: list[Piece]
    """Of a dataset."""


def make_rank_batch(rows: HostBatch, spec: RunSpec, device: torch.device) -> RankBatch:
    fixed = rows.fixed
    return RankBatch(
        trajectories=to_device(fixed | rows.varying, spec, device),
        steps=rows.steps,
        returns=rows.returns,
        mean_version=float(fixed["policy_version"].mean()),
        keys=fixed.get("key"),
        pieces=[Piece(*row) for row in fixed["piece"][:, 0].tolist()] if spec.dataset else [],
    )
