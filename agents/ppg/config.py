"""PPG's settings."""

from ...core.settings import Count, NotNegative
from ..ppo.config import PpoConfig


class PpgConfig(PpoConfig):
    phase_updates: Count = 8
    """Updates in a policy phase. The learner holds their batches until the phase ends."""
    auxiliary_epochs: Count = 3
    clone_weight: NotNegative = 1.0
    """Of the divergence from the policy with which an auxiliary phase began."""
