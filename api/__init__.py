"""Public: train a policy and use it, from Python. Needs the `train` extra."""

from ..cli.trained import Policy
from ..core.errors import ConfigError, HeadraceError
from .loading import load_policy
from .training import Run, train

__all__ = ["ConfigError", "HeadraceError", "Policy", "Run", "load_policy", "train"]
