"""A rank's share of a batch: its trajectories on the device, and what the host knows of them."""

from dataclasses import dataclass

import torch

from ..core.codec import Array
from ..policy.fields import Piece
from ..policy.spec import RunSpec
from .screening import Rows
from .trajectories import Trajectories, to_device


@dataclass
class Share:
    trajectories: Trajectories
    steps: int
    returns: list[tuple[int, float]]
    mean_version: float
    keys: Array | None
    """In a buffer."""
    pieces: list[Piece]
    """Of a dataset."""


def make_share(rows: Rows, spec: RunSpec, device: torch.device) -> Share:
    fixed = rows.fixed
    return Share(
        trajectories=to_device(rows, spec, device),
        steps=rows.steps,
        returns=rows.returns,
        mean_version=float(fixed["policy_version"].mean()),
        keys=fixed.get("key"),
        pieces=[Piece(*row) for row in fixed["piece"][:, 0].tolist()] if spec.dataset else [],
    )
