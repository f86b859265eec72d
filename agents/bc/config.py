"""The settings of behaviour cloning."""

from typing import Self

from pydantic import model_validator

from ...core.settings import Raw, merge
from ...core.spaces import Spaces
from ..config import DATASET, ActorCriticConfig


class BcConfig(ActorCriticConfig):
    plan = DATASET
    table = {"sampler": "uniform", "max_times_sampled": 1, "max_steps": 65_536}

    @model_validator(mode="after")
    def _has_no_discount(self) -> Self:
        if self.type == "bc" and self.gamma != BcConfig.model_fields["gamma"].default:
            raise ValueError("gamma does not apply to bc")
        return self

    @classmethod
    def first_defaults(cls, spaces: Spaces) -> Raw:
        own = {
            "steps": None,
            "actor": {"unroll": 8},
            "algorithm": {"batch_steps": 256, "epochs": 1},
        }
        return merge(super().first_defaults(spaces), own)
