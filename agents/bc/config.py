"""This module has the settings of behaviour cloning."""

from typing import Self

from pydantic import model_validator

from ...core.settings import Raw, merge
from ...core.spaces import Spaces
from ..config import DATASET, ActorCriticConfig


class BcConfig(ActorCriticConfig):
    """Behaviour cloning trains on a dataset, and adds no settings to those of every agent."""

    plan = DATASET
    table = {"sampler": "uniform", "max_times_sampled": 1, "max_steps": 65_536}

    @model_validator(mode="after")
    def _has_no_discount(self) -> Self:
        if self.type == "bc" and self.gamma != BcConfig.model_fields["gamma"].default:
            raise ValueError("gamma does not apply to bc")
        return self

    @classmethod
    def defaults(cls, spaces: Spaces) -> Raw:
        algorithm: Raw = {"batch_steps": 256}
        unroll = 8
        if not spaces.has_planes:  # here a trajectory costs more to send than to train on
            algorithm = {"batch_steps": 2048, "epochs": 4, "optimizer": "muon"}
            unroll = 32
        elif spaces.has_large_images:
            algorithm["learning_rate"] = 5e-4
        elif spaces.has_continuous_actions:
            algorithm["learning_rate"] = 3e-4
        normalizes = not spaces.has_planes or spaces.has_continuous_actions
        tuned = {
            "steps": None,
            "network": {"normalize_observations": normalizes},
            "actor": {"unroll": unroll},
            "algorithm": algorithm,
        }
        return merge(super().defaults(spaces), tuned)
