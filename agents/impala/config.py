"""IMPALA's settings."""

from ...core.settings import Raw, merge
from ...core.spaces import Spaces
from ..config import PolicyGradientConfig


class ImpalaConfig(PolicyGradientConfig):
    whole_trajectories = True

    @classmethod
    def first_defaults(cls, spaces: Spaces) -> Raw:
        return merge(
            super().first_defaults(spaces), {"algorithm": {"batch_steps": 512, "epochs": 1}}
        )
