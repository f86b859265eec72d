"""The learner's settings. This module does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from ..core.settings import Count, Fraction, NotNegative, Positive, Settings
from ..policy.spec import RunSpec


class PpoConfig(Settings):
    batch_steps: Count = 1024
    """Steps in one update. A multiple of `actor.unroll`."""
    minibatch_steps: Count = 256
    epochs: Count = 4
    learning_rate: Positive = 1e-3
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    clip: Positive = 0.2
    entropy_weight: NotNegative = 0.01
    value_weight: NotNegative = 0.5
    max_gradient_norm: Positive = 0.5
    normalize_rewards: bool = True
    """Divide rewards by the running deviation of the discounted return."""
    correction: Literal["vtrace", "decoupled"] = "vtrace"
    """How to allow for data from older weights."""

    @model_validator(mode="after")
    def _whole_minibatches(self) -> Self:
        if self.batch_steps % self.minibatch_steps:
            raise ValueError(
                f"batch_steps ({self.batch_steps}) must be a multiple of "
                f"minibatch_steps ({self.minibatch_steps})"
            )
        return self


class LearnerConfig(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: Count | None = None
    checkpoint_seconds: Positive = 300.0
    checkpoints_kept: Count = 3


@dataclass(frozen=True)
class Job:
    spec: RunSpec
    ppo: PpoConfig
    learner: LearnerConfig
    steps: int
    target_return: float | None
    folder: Path
