"""This module has the settings of DQN."""

from typing import Literal, Self

from pydantic import model_validator

from ...core.errors import ConfigError
from ...core.settings import Count, Fraction, Raw, Settings, merge
from ...core.spaces import Spaces
from ...nets.config import NetworkConfig
from ..config import BUFFER, ActorCriticConfig, NumberOrSchedule, Schedule


class Exploration(Settings):
    """Each environment has its own epsilon, spread log-uniformly from `most` to `least`."""

    most: Fraction = 1.0
    """No environment takes random actions with a higher probability than this."""
    least: Fraction = 0.001
    """No environment takes random actions with a lower probability than this."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if not 0 < self.least <= self.most:
            raise ValueError("least should be above 0, and not above most")
        return self


class DqnConfig(ActorCriticConfig):
    """DQN adds these settings to those of every agent."""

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
    """A return sums this many rewards before it bootstraps."""
    td_loss: Literal["huber", "squared"] = "huber"
    """The loss on the TD error is the Huber loss, or half the squared error."""
    target_updates: Count = 32
    """The target network is refreshed once in this many updates."""
    importance_exponent: NumberOrSchedule = Schedule(start=0.4)
    """This exponent of the importance weights fully corrects for prioritized sampling at 1.

    It is a number or a schedule.
    """
    exploration: Exploration = Exploration()
    """The environments' epsilons are spread over this range."""

    @classmethod
    def defaults(cls, spaces: Spaces) -> Raw:
        network: Raw = {}
        actor: Raw = {"unroll": 8}
        algorithm: Raw = {"max_gradient_norm": 10}
        if spaces.has_large_images:
            actor["envs"] = 32
            algorithm["learning_rate"] = 5e-4
        elif spaces.has_planes:
            # At a constant rate, the greedy policy swings from one update to the next.
            algorithm |= {"learning_rate": Schedule(start=5e-4, end=0), "target_updates": 8}
        else:
            network |= {
                "hidden": 128,
                "activation": "relu",
                "layer_norm": True,
                "normalize_observations": True,
            }
            algorithm |= {
                "optimizer": "muon",
                "muon_scale": 5,
                "learning_rate": Schedule(start=2e-3, end=0),
                "gamma": 0.993,
                "n_step": 4,
                "recency_exponent": 7,  # on priorities, so the chance of a draw has a power of 4.2
                "td_loss": "squared",  # the Huber loss underweights an episode's large last error
                "target_updates": 1,
                "importance_exponent": 1,
                "exploration": Exploration(most=0.4),
            }
        if spaces.has_goals:
            # Under a relabelled goal, the later actions of an n-step return aim at something else.
            exploration = Exploration(most=0.4, least=0.05)
            algorithm |= {"epochs": 4, "n_step": 1, "exploration": exploration}
        tuned = {"network": network, "actor": actor, "algorithm": algorithm}
        return merge(super().defaults(spaces), tuned)

    def check(self, spaces: Spaces, network: NetworkConfig) -> None:
        for name, head in spaces.actions.items():
            if head.kind != "choice":
                raise ConfigError(
                    f"DQN needs Discrete or MultiDiscrete actions, and {name!r} is neither. "
                    "Set algorithm.type to ppo."
                )
