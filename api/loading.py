"""Loads a policy from a run folder."""

from os import PathLike
from pathlib import Path

from ..evaluation.policy import TrainedPolicy, restore_policy
from ..runs.checkpoints import find_checkpoint


def load_policy(
    run_folder: str | PathLike[str], *, checkpoint: str | int = "last", device: str = "cpu"
) -> TrainedPolicy:
    """`checkpoint` is "last", "best", or the steps of one."""
    found = find_checkpoint(Path(run_folder), str(checkpoint))
    return TrainedPolicy(restore_policy(found, device), found.state.spec)
