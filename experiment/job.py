"""A job is what a learner is asked to do: its settings, its limits and its curriculum."""

import functools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from ..agents.config import AgentConfig
from ..agents.spec import RunSpec
from ..core.credentials import mask
from ..core.objects import digest_of
from ..core.settings import Arguments, Count, NonNegativeInt, Positive, Settings, SmallCount
from ..core.spaces import EnvConfig
from ..envs.names import GAMES
from ..nets.config import Device
from ..offline.config import DatasetConfig
from ..offline.demonstrations import DemonstrationsConfig
from ..runs.checkpoints import Scoring
from ..runs.loggers import LoggerConfig
from ..runs.progress import Counters


class Stage(Settings):
    """A stage of the curriculum begins when either of its conditions holds."""

    args: Arguments
    """These arguments override those of the stage before."""
    at_steps: Count | None = None
    """The stage begins when the run reaches this many steps."""
    at_return: float | None = None
    """The stage begins when the stage before reaches this mean return over 100 episodes."""

    @model_validator(mode="after")
    def _can_begin(self) -> Self:
        if self.at_steps is None and self.at_return is None:
            raise ValueError("a stage needs at_steps or at_return")
        return self


@dataclass(frozen=True)
class Curriculum:
    later: tuple[Stage, ...] = ()
    """Stage 0 is the environment as configured, and these are stages 1 and up."""

    def env_at(self, stage: int, first: EnvConfig) -> EnvConfig:
        args = dict(first.args)
        for reached in self.later[:stage]:
            args |= reached.args
        return first.model_copy(update={"args": args})

    def is_last(self, stage: int) -> bool:
        return stage >= len(self.later)

    def is_due(self, counters: Counters) -> bool:
        """Returns whether the next stage should begin."""
        if self.is_last(counters.stage):
            return False
        stage = self.later[counters.stage]
        by_steps = stage.at_steps is not None and counters.steps >= stage.at_steps
        return by_steps or counters.has_reached(stage.at_return)


class LearnerConfig(Settings):
    count: SmallCount = 1
    """`headrace train` starts this many ranks."""
    device: Device = "auto"
    """The learner trains on this device. `auto` is CUDA if there is a GPU, and never `mps`."""
    threads: SmallCount | None = None
    """Each rank uses this many CPU threads.

    By default ranks share all of up to 4 cores, or three quarters of more, or half for one
    on-policy epoch of `nature` in bf16. They use fewer on a busy machine. An MLP uses only as many
    as its minibatches keep busy.
    """
    compile: bool = False
    """This applies `torch.compile` to the encoder."""
    cuda_graph: bool = False
    """This captures an update's step as a CUDA graph, and replays it for the other minibatches."""
    prefetch: Annotated[int, Field(ge=0, le=8)] | None = None
    """This many batches are uploaded during an update. Each adds 1 to the policy lag.

    The default is 1, but 0 for on-policy data on a CPU, where lag costs more than the wait.
    """
    publish_bf16: bool = False
    """This rounds the published matrices to bf16, which halves what actors download."""
    fixed_lag: Annotated[NonNegativeInt, Field(le=1)] | None = None
    """Every batch comes from weights exactly this many updates old, so a run is reproducible."""
    warmup_steps: NonNegativeInt | None = None
    """With `start_from`, only the critics learn for this many steps, and the policy then slowly.

    If the critics are new, the default is 3 batches on-policy, or else 3,000. 0 turns it off.
    """
    straggler_seconds: Positive = 30.0
    """Ranks that have data wait this long for one that has none."""
    timeout_seconds: Positive = 300.0
    """A rank that does not answer for this long is lost."""
    max_bad_updates: Count = 10
    """The run stops after losing this many updates in a row to non-finite data or gradients."""


class CheckpointConfig(Settings):
    every_seconds: Positive = 300.0
    """A checkpoint is written this often, and when the run ends."""
    every_updates: Count | None = None
    """A checkpoint is also written once in this many updates."""
    keep: Count = 3
    """This many of the newest checkpoints are kept, and the best one as well."""


class EvalConfig(Settings):
    every_steps: Count | None = None
    """The policy is evaluated this often during training and at the end. The default is never."""
    episodes: Count = 10
    """Each evaluation plays this many episodes."""
    max_steps: Count = 100_000
    """An episode is cut short after this many steps."""
    sample: bool = False
    """If this is true, actions are sampled as in training. Otherwise they are greedy."""
    env_args: Arguments = {}
    """These arguments override those of the checkpoint's stage."""
    held_out: bool = False
    """This plays Procgen levels that the run never trains on."""
    video: bool = False
    """This records one episode of each evaluation, in the run's `videos/`."""
    target_return: float | None = None
    """The run stops when an evaluation reaches this mean return."""
    patience: Count | None = None
    """The run stops after this many evaluations in a row with no new best."""

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        needs_period = self.target_return is not None or self.patience or self.video
        if not self.every_steps and (needs_period or self.held_out or self.env_args):
            raise ValueError("set every_steps too, or nothing is evaluated")
        return self


@dataclass(frozen=True)
class Job:
    spec: RunSpec
    """The spec is that of the first stage."""
    algorithm: AgentConfig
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
    demonstrations: DemonstrationsConfig | None = None
    evaluation: EvalConfig = field(default_factory=EvalConfig)
    loggers: tuple[LoggerConfig, ...] = ()
    priority_exponent: float = 0.0
    """The main table draws in proportion to this power of the priority."""

    @property
    def horizon(self) -> int | None:
        """Returns about how many steps the run will have, if known, for schedules and displays."""
        limits = [self.steps]
        if self.updates and not self.algorithm.plan.is_replayed:
            limits.append(self.updates * self.algorithm.batch_steps)
        if self.dataset and self.dataset.epochs and (size := self.spec.dataset):
            share = 1 - size.held_out / size.episodes
            limits.append(math.ceil(self.dataset.epochs * size.steps * share))
        return min(filter(None, limits), default=None)

    @property
    def trajectories(self) -> int:
        """Returns the number of trajectories in a batch, over all ranks."""
        return self.algorithm.batch_steps // self.spec.actor.unroll

    @property
    def policies(self) -> dict[str, "Job"]:
        return {name: replace(self, spec=spec) for name, spec in self.spec.policies.items()}

    @functools.cached_property
    def scoring(self) -> Scoring:
        env = self.spec.env
        names = {f"env.wrappers.{index}": each.type for index, each in enumerate(env.wrappers)}
        names["env.id"] = env.id.removeprefix(f"{GAMES}:")
        code = {setting: digest for setting, name in names.items() if (digest := digest_of(name))}
        config = self.evaluation
        if not config.every_steps:
            return Scoring(code=code)
        evaluation = config.model_dump(include={"max_steps", "sample", "env_args", "held_out"})
        if self.spec.self_play:
            evaluation["stops"] = config.target_return is not None or bool(config.patience)
        return Scoring(evaluation=mask(evaluation), code=code)

    def limit_reached(self, counters: Counters) -> str:
        """Returns a phrase that names the limit that the run has reached, or "" if none."""
        if self.curriculum.is_last(counters.stage) and counters.has_reached(self.target_return):
            return f"reached the target return of {self.target_return:g}"
        for unit, limit in (("steps", self.steps), ("updates", self.updates)):
            if limit and getattr(counters, unit) >= limit:
                return f"reached the limit of {limit:,} {unit}"
        return ""

    def spec_at(self, stage: int) -> RunSpec:
        env = self.curriculum.env_at(stage, self.spec.env)
        return self.spec.model_copy(update={"env": env, "stage": stage})
