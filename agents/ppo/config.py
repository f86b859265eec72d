"""PPO's settings."""

from typing import Literal

from ...core.settings import Positive, Raw, merge
from ...core.spaces import Spaces
from ..config import PolicyGradientConfig
from ..schedule import Schedule

_FALLING = Schedule(start=1e-3, end=0)
"""At a constant rate, a good policy is often lost again."""
_FOR_VECTORS: Raw = {
    "network": {"normalize_observations": True},
    "algorithm": {"optimizer": "muon", "learning_rate": _FALLING, "gamma": 0.995},
}
_FOR_CONTINUOUS_ACTIONS: Raw = {
    "network": {"initial_deviation": 0.4},
    "algorithm": {"batch_steps": 1024, "epochs": 4, "gamma": 0.99},
}
# Grids tend to have sparse rewards, and until the first, Muon takes full steps on noise.
_FOR_GRIDS: Raw = {"algorithm": {"learning_rate": _FALLING}}


class PpoConfig(PolicyGradientConfig):
    clip: Positive = 0.2
    correction: Literal["decoupled", "vtrace", "adaptive"] = "decoupled"
    """How it allows for data from older weights."""

    @classmethod
    def defaults(cls, spaces: Spaces) -> Raw:
        defaults = cls.first_defaults(spaces)
        if spaces.has_pictures:
            return defaults
        defaults = merge(defaults, _FOR_GRIDS if spaces.has_planes else _FOR_VECTORS)
        return merge(defaults, _FOR_CONTINUOUS_ACTIONS if spaces.has_continuous_actions else {})
