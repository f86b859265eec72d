"""The learner's settings. This module does not import torch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from ..agents.schedule import NumberOrSchedule, Schedule
from ..agents.spec import Exploration, RunSpec
from ..core.imports import built_in_or_import_path, is_import_path
from ..core.settings import Arguments, Count, Fraction, NotNegative, Positive, Settings
from ..nets.config import Device
from ..offline.config import DatasetConfig
from .curriculum import Curriculum

Kind = Literal["ppo", "impala", "dqn", "bc"]
KINDS: tuple[Kind, ...] = get_args(Kind)
_ON_POLICY = ("ppo", "impala")
ONLY_FOR = {
    **dict.fromkeys(("clip", "correction"), ("ppo",)),
    **dict.fromkeys(("gae_lambda", "entropy_weight", "value_weight", "max_kl"), _ON_POLICY),
    **dict.fromkeys(("n_step", "target_updates", "importance_exponent", "exploration"), ("dqn",)),
    "gamma": (*_ON_POLICY, "dqn"),
}


class AlgorithmConfig(Settings):
    type: Annotated[str, built_in_or_import_path(*KINDS)] = "ppo"
    like: Kind | None = None
    """The built-in algorithm whose data and defaults the user's own one takes. Unset: `ppo`."""
    args: Arguments = {}
    """Keyword arguments of the user's own algorithm."""
    batch_steps: Count = 1024
    """Steps in one update, over all ranks."""
    minibatch_steps: Count = 256
    epochs: Count = 4
    learning_rate: NumberOrSchedule = Schedule(start=1e-3)
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    clip: Positive = 0.2
    correction: Literal["decoupled", "vtrace", "adaptive"] = "decoupled"
    """How PPO allows for data from older weights."""
    entropy_weight: NumberOrSchedule = Schedule(start=0.01)
    value_weight: NotNegative = 0.5
    max_gradient_norm: Positive = 0.5
    max_kl: Positive | None = None
    """An update takes no more steps once it has moved the policy this far."""
    normalize_rewards: bool = True
    """Divide rewards by the running deviation of the discounted return."""
    n_step: Count = 3
    target_updates: Count = 32
    """The target network is refreshed after this many."""
    importance_exponent: NumberOrSchedule = Schedule(start=0.4)
    exploration: Exploration = Exploration()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.batch_steps % self.minibatch_steps:
            raise ValueError(
                f"batch_steps ({self.batch_steps}) must be a multiple of "
                f"minibatch_steps ({self.minibatch_steps})"
            )
        if self.normalize_rewards and self.kind not in _ON_POLICY:
            raise ValueError(f"normalize_rewards must be false for {self.kind}")
        if is_import_path(self.type):
            return self
        if self.args or self.like:
            raise ValueError(
                "args and like are for your own algorithm: set type to its import path"
            )
        for key, kinds in ONLY_FOR.items():
            if (
                self.type not in kinds
                and getattr(self, key) != type(self).model_fields[key].default
            ):
                raise ValueError(f"{key} does not apply to {self.type}")
        return self

    @property
    def kind(self) -> str:
        return self.like or "ppo" if is_import_path(self.type) else self.type

    @property
    def minibatches(self) -> int:
        return self.batch_steps // self.minibatch_steps


class LearnerConfig(Settings):
    count: Count = 1
    """How many ranks `headrace train` starts."""
    device: Device = "auto"
    threads: Count | None = None
    compile: bool = False
    prefetch: Annotated[int, Field(ge=0, le=8)] | None = None
    """Batches made ready on the device during an update. Each adds 1 to the policy lag.

    Unset: 1, but 0 for on-policy data on a CPU, where lag costs more than the wait.
    """
    straggler_seconds: Positive = 30.0
    """How long ranks that have data wait for one that has none."""
    timeout_seconds: Positive = 300.0
    """A rank that does not answer for this long is lost."""
    max_bad_updates: Count = 10
    """The run stops after this many in a row that were lost to non-finite data or gradients."""


class CheckpointConfig(Settings):
    every_seconds: Positive = 300.0
    every_updates: Count | None = None
    keep: Count = 3
    """The newest ones. The best is kept besides."""


@dataclass(frozen=True)
class Job:
    spec: RunSpec
    """At the first stage."""
    algorithm: AlgorithmConfig
    learner: LearnerConfig
    checkpoint: CheckpointConfig
    curriculum: Curriculum
    steps: int | None
    updates: int | None
    target_return: float | None
    dataset: DatasetConfig | None
    start_from: Path | None
    folder: Path
    resume: bool = False

    @property
    def horizon(self) -> int:
        """About how many steps the run will have, for schedules and displays."""
        limits = [self.steps]
        if self.updates and not self.spec.q:
            limits.append(self.updates * self.algorithm.batch_steps)
        if self.dataset and (size := self.spec.dataset):
            share = 1 - size.held_out / size.episodes
            limits.append(math.ceil(self.dataset.epochs * size.steps * share))
        return min(filter(None, limits), default=1)

    @property
    def trajectories(self) -> int:
        """In a batch, over all ranks."""
        return self.algorithm.batch_steps // self.spec.actor.unroll

    def spec_at(self, stage: int) -> RunSpec:
        env = self.curriculum.env_at(stage, self.spec.env)
        return self.spec.model_copy(update={"env": env, "stage": stage})
