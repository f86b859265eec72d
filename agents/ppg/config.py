"""This module has the settings of PPG."""

from ...core.settings import Count, NotNegative
from ..ppo.config import PpoConfig


class PpgConfig(PpoConfig):
    """PPG adds these settings to those of PPO."""

    phase_updates: Count = 8
    """A policy phase has this many updates. The learner keeps their batches until it ends."""
    auxiliary_epochs: Count = 3
    """An auxiliary phase makes this many passes over the batches of the policy phase."""
    clone_weight: NotNegative = 1.0
    """This weights the KL divergence from the policy with which an auxiliary phase began."""
