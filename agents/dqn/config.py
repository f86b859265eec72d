"""DQN's settings."""

from typing import Self

from pydantic import model_validator

from ...core.errors import ConfigError
from ...core.settings import Count, Fraction, Raw, Settings, merge
from ...core.spaces import Spaces
from ...nets.config import NetworkConfig
from ..config import ActorCriticConfig
from ..plans import BUFFER
from ..schedule import NumberOrSchedule, Schedule


class Exploration(Settings):
    """The chances of a random action, which are spread log-uniformly over the environments."""

    most: Fraction = 1.0
    least: Fraction = 0.001

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if not 0 < self.least <= self.most:
            raise ValueError("least should be above 0, and not above most")
        return self


class DqnConfig(ActorCriticConfig):
    plan = BUFFER
    table = {
        "sampler": "prioritized",
        "priority_exponent": 0.6,
        "max_steps": 1_000_000,
        "min_size": 256,
        "samples_per_insert": 8,
    }
    whole_trajectories = True
    policy_kind = "action-value"

    n_step: Count = 3
    target_updates: Count = 32
    """The target network is refreshed after this many."""
    importance_exponent: NumberOrSchedule = Schedule(start=0.4)
    exploration: Exploration = Exploration()

    @classmethod
    def defaults(cls, spaces: Spaces) -> Raw:
        own = {"batch_steps": 1024, "epochs": 1, "max_gradient_norm": 10}
        return merge(super().defaults(spaces), {"actor": {"unroll": 8}, "algorithm": own})

    def check(self, spaces: Spaces, network: NetworkConfig) -> None:
        for name, head in spaces.actions.items():
            if head.kind != "choice":
                raise ConfigError(
                    f"DQN needs Discrete or MultiDiscrete actions, and {name!r} is neither. "
                    "Set algorithm.type to ppo."
                )
