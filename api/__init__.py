"""This public package trains a policy and uses it, from Python. It needs the `train` extra."""

from ..core.errors import ConfigError, HeadraceError
from ..evaluation.policy import TrainedPolicy as Policy
from .loading import load_policy
from .training import Run, train

__all__ = ["ConfigError", "HeadraceError", "Policy", "Run", "load_policy", "train"]
