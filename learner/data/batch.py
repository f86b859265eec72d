"""A rank's part of a batch: its trajectories on the device, and what the host knows of them."""

from dataclasses import dataclass

import torch

from ...agents.episodes import EndedEpisode
from ...agents.fields import Piece
from ...agents.spec import RunSpec
from ...agents.trajectories import Trajectories, to_device
from ...core.codec import Array
from .validator import HostBatch


@dataclass
class RankBatch:
    trajectories: Trajectories
    steps: int
    episodes: list[EndedEpisode]
    mean_version: float
    keys: Array | None
    """The trajectories' keys, if they come from a buffer."""
    pieces: list[Piece]
    """Which piece each trajectory is, if they come from a dataset."""


def make_rank_batch(host: HostBatch, spec: RunSpec, device: torch.device) -> RankBatch:
    fixed = host.fixed
    return RankBatch(
        trajectories=to_device(fixed | host.varying, spec, device),
        steps=host.steps,
        episodes=host.episodes,
        mean_version=float(fixed["policy_version"].mean()),
        keys=fixed.get("key"),
        pieces=[Piece(*row) for row in fixed["piece"][:, 0].tolist()] if spec.dataset else [],
    )
