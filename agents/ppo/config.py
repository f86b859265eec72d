"""PPO's settings."""

from typing import Literal

from ...core.settings import NotNegative, Positive, Raw, merge
from ...core.spaces import Spaces
from ..config import PolicyGradientConfig, Schedule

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
# A policy that always plays one line meets only the answers to that line.
_FOR_SELF_PLAY: Raw = {"algorithm": {"entropy_weight": 0.05}}
_FOR_BOARDS: Raw = {"network": {"width": 2}}
_FOR_PICTURES: Raw = {
    "network": {"type": "patches"},
    "actor": {"envs": 64},
    "algorithm": {
        "optimizer": "muon",
        "learning_rate": _FALLING,
        "correction": "decoupled",
        "advantage_floor": 0.3,  # or else, until rewards come, Muon loses its entropy to noise
    },
}


class PpoConfig(PolicyGradientConfig):
    clip: Positive = 0.2
    correction: Literal["decoupled", "vtrace", "adaptive"] = "decoupled"
    """How it allows for data from older weights."""
    advantage_floor: NotNegative = 0.0
    """Advantages are divided by their deviation, or by this if it is larger."""

    @classmethod
    def defaults(cls, spaces: Spaces) -> Raw:
        defaults = cls.first_defaults(spaces)
        if spaces.has_pictures:
            # With continuous actions, these learnt more slowly than the first defaults.
            return merge(defaults, {} if spaces.has_continuous_actions else _FOR_PICTURES)
        defaults = merge(defaults, _FOR_GRIDS if spaces.has_planes else _FOR_VECTORS)
        if spaces.has_continuous_actions:
            return merge(defaults, _FOR_CONTINUOUS_ACTIONS)
        if spaces.is_competitive:
            return merge(merge(defaults, _FOR_SELF_PLAY), _FOR_BOARDS if spaces.has_planes else {})
        return defaults
