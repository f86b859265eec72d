"""Loads a policy from a run folder."""

from os import PathLike

from ..evaluation.policy import TrainedPolicy, restore_policy, select_policy
from ..runs.checkpoints import find_checkpoint
from ..runs.remote import readable


def load_policy(
    run_folder: str | PathLike[str],
    *,
    checkpoint: str | int = "last",
    device: str = "cpu",
    policy: str | None = None,
) -> TrainedPolicy:
    """`checkpoint` is "last", "best", or the steps of one.

    In a game with several policies, `policy` names one, or an agent that it plays.
    """
    found = select_policy(
        find_checkpoint(readable(run_folder), str(checkpoint)), policy, "`policy`"
    )
    return TrainedPolicy(restore_policy(found, device), found.state.spec)
