"""A rank's share of a batch: its trajectories on the device, and what the host knows of them."""

from dataclasses import dataclass

import torch

from ..core.codec import Array
from ..policy.fields import Piece
from ..policy.spec import RunSpec
from .screening import Rows
from .trajectories import Trajectories, to_device

_STALE_LAG = 2
"""The actors' values cost no learning at a lag of 1.2, and a fifth more steps at 2.2."""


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

    def forget_stale_values(self, version: int) -> None:
        if version - self.mean_version >= _STALE_LAG:
            self.trajectories.values = self.trajectories.next_values = None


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
