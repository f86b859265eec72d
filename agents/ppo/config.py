"""PPO's settings."""

from typing import Literal

from ...core.settings import Positive
from ..config import PolicyGradientConfig


class PpoConfig(PolicyGradientConfig):
    clip: Positive = 0.2
    correction: Literal["decoupled", "vtrace", "adaptive"] = "decoupled"
    """How it allows for data from older weights."""
