"""Public: train a policy and use it, from Python. Needs the `train` extra."""

from ..core.errors import ConfigError, HeadraceError
from ..evaluation.policy import TrainedPolicy as Policy
from .loading import load_policy
from .training import Run, train

__all__ = ["ConfigError", "HeadraceError", "Policy", "Run", "load_policy", "train"]
