"""This module has the settings of IMPALA."""

from ...core.settings import Raw, merge
from ...core.spaces import Spaces
from ..config import PolicyGradientConfig


class ImpalaConfig(PolicyGradientConfig):
    """IMPALA adds no settings to those of the policy-gradient agents."""

    whole_trajectories = True

    @classmethod
    def defaults(cls, spaces: Spaces) -> Raw:
        network: Raw = {}
        actor: Raw = {}
        algorithm: Raw = {"batch_steps": 512, "epochs": 1}
        if spaces.has_continuous_actions:
            network["normalize_observations"] = True
            algorithm |= {"learning_rate": 3e-4, "entropy_weight": 0}
        if spaces.has_large_images:
            actor["envs"] = 32
            algorithm |= {"learning_rate": 5e-4, "gae_lambda": 0.9}
        tuned = {"network": network, "actor": actor, "algorithm": algorithm}
        return merge(super().defaults(spaces), tuned)
