"""This public package trains a policy and uses it, from Python. It needs the `train` extra."""

from typing import TYPE_CHECKING, Any

from ..core.errors import ConfigError, HeadraceError
from .runs import Evaluation, Run, load_policy, load_run, train
from .sweeps import Sweep, SweepResult, sweep

if TYPE_CHECKING:
    from ..evaluation.policy import TrainedPolicy as Policy

__all__ = [
    "ConfigError",
    "Evaluation",
    "HeadraceError",
    "Policy",
    "Run",
    "Sweep",
    "SweepResult",
    "load_policy",
    "load_run",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    """Imports `Policy` on first use, since it alone needs torch in the caller's process."""
    if name != "Policy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ..evaluation.policy import TrainedPolicy

    return TrainedPolicy
