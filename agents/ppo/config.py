"""This module has the settings of PPO."""

from typing import Annotated, Literal

from pydantic import field_validator

from ...core.settings import NotNegative, Positive, Raw, merge, number_or
from ...core.spaces import Spaces
from ...envs.layout import has_unbounded_actions
from ..config import PolicyGradientConfig, Schedule


class PpoConfig(PolicyGradientConfig):
    """PPO adds these settings to those of the policy-gradient agents."""

    clip: Annotated[Schedule | float, number_or(Positive, Schedule)] = 0.2
    """The probability ratio is clipped to this distance from 1. It is a number or a schedule."""
    correction: Literal["decoupled", "vtrace", "adaptive"] = "decoupled"
    """The correction says how the loss allows for data that older weights collected."""
    advantage_floor: NotNegative = 0.0
    """Advantages are divided by their standard deviation, or by this if it is larger."""

    @field_validator("clip")
    @classmethod
    def _can_learn(cls, clip: Schedule | float) -> Schedule | float:
        if not isinstance(clip, Schedule):
            return clip
        if not clip.peak:
            raise ValueError("clip should be above 0 at its start or its end")
        return clip.start if clip.end is None else clip

    @property
    def clip_schedule(self) -> Schedule:
        """Returns `clip` for `UpdateContext.value_of`. The field itself keeps a number as it is."""
        return self.clip if isinstance(self.clip, Schedule) else Schedule(start=self.clip)

    @property
    def needs_acting_values(self) -> bool:
        return self.correction == "adaptive"

    @classmethod
    def defaults(cls, spaces: Spaces) -> Raw:
        network: Raw = {}
        actor: Raw = {}
        # At a constant learning rate, a good policy is often lost again.
        algorithm: Raw = {"learning_rate": Schedule(start=1e-3, end=0)}
        if spaces.has_large_images:
            actor["envs"] = 32
            algorithm |= {"batch_steps": 2048, "epochs": 2}
            if spaces.has_continuous_actions:  # here, Muon and `patches` learnt more slowly
                algorithm |= {"learning_rate": 5e-4, "correction": "adaptive", "gae_lambda": 0.9}
            else:
                actor["unroll"] = 64
                # Without the floor, Muon loses its entropy to noise until rewards come.
                algorithm |= {"optimizer": "muon", "advantage_floor": 0.3, "weight_decay": 0.03}
                # The value's gradient is less noisy than the policy's, so it shapes the encoder.
                algorithm |= {"value_weight": 2, "gae_lambda": 0.92}
                if spaces.has_colour_images:
                    network["type"] = "attention"
                else:
                    network["type"] = "strips"  # a step moves its policy further
                    algorithm["learning_rate"] = Schedule(start=6e-4, end=0)
        elif not spaces.has_planes:
            # Grids keep Adam: their rewards tend to be sparse, and Muon takes full steps on noise.
            network["normalize_observations"] = True
            algorithm |= {"optimizer": "muon", "gamma": 0.995}
        if spaces.has_continuous_actions:
            network["normalize_observations"] = True
            algorithm |= {"entropy_weight": 0, "gamma": 0.99}
            # Unbounded actions keep 1, as in Isaac Lab: each update moves by a share of it.
            if not (spaces.has_large_images or has_unbounded_actions(spaces)):
                network["initial_deviation"] = 0.4
        elif spaces.is_competitive and not spaces.has_large_images:
            # A policy that always plays the same moves meets only the replies to those moves.
            algorithm["entropy_weight"] = 0.05
            network["width"] = 2 if spaces.has_planes else 1
        tuned = {"network": network, "actor": actor, "algorithm": algorithm}
        return merge(super().defaults(spaces), tuned)
