"""Loads a policy from a run folder."""

from os import PathLike
from pathlib import Path

from ..evaluation.policy import Policy, load_network
from ..runs.checkpoints import find_checkpoint


def load_policy(
    run_folder: str | PathLike[str], *, checkpoint: str | int = "last", device: str = "cpu"
) -> Policy:
    """`checkpoint` is "last", "best", or the steps of one."""
    found = find_checkpoint(Path(run_folder), str(checkpoint))
    return Policy(load_network(found, device), found.state.spec)
