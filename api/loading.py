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
    """Returns a trained policy that is ready to act in one environment.

    Args:
        run_folder: the run's folder, or its URL.
        checkpoint: "last", "best", or the step count of a checkpoint.
        device: the torch device that runs the policy.
        policy: the name of a policy, or of an agent that it plays, in a game with several.

    Raises:
        ConfigError: if the run has no such checkpoint or policy.
    """
    saved = find_checkpoint(readable(run_folder), str(checkpoint))
    selected = select_policy(saved, policy, "`policy`")
    return TrainedPolicy(restore_policy(selected, device), selected.state.spec)
