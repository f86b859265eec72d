"""An experiment: every setting of a run, checked before anything starts."""

import functools
import io
from pathlib import Path
from typing import Literal, Self

from pydantic import create_model, model_validator
from ruamel.yaml import YAML

from ..agents.config import AgentConfig
from ..agents.format1 import spec_fields
from ..agents.plans import DATASET
from ..agents.registry import nearest_built_in
from ..agents.schedule import Schedule
from ..agents.spec import ActorConfig, DatasetSpec, RunSpec
from ..core.env_config import EnvConfig
from ..core.settings import Count, Raw, Settings, Whole, group_of, merge
from ..core.spaces import Spaces
from ..core.validation import validate
from ..nets.config import NetworkConfig
from ..offline.config import DatasetConfig
from ..offline.dataset import Dataset
from ..replay.config import ReplayConfig
from .curriculum import Curriculum, Stage
from .job import CheckpointConfig, Job, LearnerConfig
from .tables import check_table, table_defaults, with_side_tables

NO_ENV = "none"
"""The `env.id` of a run that knows only its dataset."""


class Experiment(Settings):
    format: Literal[1] = 1
    env: EnvConfig
    curriculum: tuple[Stage, ...] = ()
    dataset: DatasetConfig | None = None
    start_from: Path | None = None
    """A run folder, whose last policy this run starts with."""
    steps: Count | None = 1_000_000
    updates: Count | None = None
    target_return: float | None = None
    """Stop when the mean return of the last 100 episodes of the last stage reaches this."""
    seed: Whole = 0
    network: NetworkConfig = NetworkConfig()
    actor: ActorConfig = ActorConfig()
    algorithm: AgentConfig = AgentConfig(type="")
    """`experiment_class` puts the agent's own class here."""
    learner: LearnerConfig = LearnerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    replay: ReplayConfig = ReplayConfig()

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        self._check_batch()
        self._check_dataset()
        self._check_schedules()
        steps = self.algorithm.batch_steps
        check_table(
            self.replay, self.algorithm.plan, steps, steps // self.actor.unroll, self.learner.count
        )
        return self

    def _check_dataset(self) -> None:
        if not self.dataset:
            if self.algorithm.plan == DATASET:
                raise ValueError("behaviour cloning needs dataset.path")
        elif self.algorithm.plan != DATASET:
            raise ValueError("only behaviour cloning trains on a dataset: set algorithm.type to bc")
        elif self.curriculum or self.target_return is not None:
            raise ValueError("a dataset gives no returns: remove curriculum and target_return")

    def _check_schedules(self) -> None:
        if self.steps or self.dataset or (self.updates and not self.algorithm.plan.is_replayed):
            return
        for name, value in self.algorithm:
            if isinstance(value, Schedule) and value.end is not None and not value.steps:
                raise ValueError(f"with no limit on steps, algorithm.{name} needs its own `steps`")

    def _check_batch(self) -> None:
        algorithm = self.algorithm
        unroll = self.actor.unroll
        ranks = self.learner.count
        if algorithm.batch_steps % (unroll * ranks):
            raise ValueError(
                f"algorithm.batch_steps ({algorithm.batch_steps}) must be a multiple of "
                f"actor.unroll ({unroll})" + (f" times learner.count ({ranks})" * (ranks > 1))
            )
        in_order = algorithm.whole_trajectories or self.network.state_size
        if in_order and algorithm.minibatch_steps % unroll:
            raise ValueError(
                f"with {algorithm.type} on this network, minibatches are whole trajectories: make "
                f"algorithm.minibatch_steps a multiple of actor.unroll ({unroll})"
            )

    @property
    def title(self) -> str:
        return self.dataset.path if self.dataset else self.env.id

    def to_yaml(self) -> str:
        text = io.StringIO()
        yaml = YAML()
        yaml.dump(self.model_dump(mode="json"), text)
        return text.getvalue()

    def stage_envs(self) -> list[EnvConfig]:
        curriculum = Curriculum(self.curriculum)
        return [curriculum.env_at(stage, self.env) for stage in range(len(self.curriculum) + 1)]

    def spec(self, spaces: Spaces) -> RunSpec:
        size = None
        if self.dataset:
            data = Dataset(self.dataset.path)
            held_out = self.dataset.held_out_of(data.episodes)
            size = DatasetSpec(episodes=data.episodes, steps=data.steps, held_out=held_out)
        fields = spec_fields(self.algorithm)
        if self.env.observations:
            fields["format"] = 2
        return RunSpec(
            env=self.env,
            spaces=spaces,
            network=self.network,
            actor=self.actor,
            gamma=self.algorithm.gamma,
            seed=self.seed,
            dataset=size,
            **fields,
        )

    def job(self, spaces: Spaces, folder: Path, resume: bool = False) -> Job:
        return Job(
            spec=self.spec(spaces),
            algorithm=self.algorithm,
            learner=self.learner,
            checkpoint=self.checkpoint,
            curriculum=Curriculum(self.curriculum),
            steps=self.steps,
            updates=self.updates,
            target_return=self.target_return,
            dataset=self.dataset,
            start_from=self.start_from,
            folder=folder,
            resume=resume,
        )


@functools.cache
def experiment_class(algorithm: type[AgentConfig]) -> type[Experiment]:
    return create_model("Experiment", __base__=Experiment, algorithm=(algorithm, ...))


class _Untrained(Experiment):
    @model_validator(mode="after")
    def _can_train(self) -> Self:
        return self


def read_loosely(raw: Raw) -> Experiment:
    """Catches a misspelt key, but leaves out what needs the environment or the agent's code."""
    own = {key: value for key, value in raw.items() if key not in ("algorithm", "network")}
    return validate(_Untrained, merge({"env": {"id": NO_ENV}}, own))


def replay_config(raw: Raw) -> ReplayConfig:
    """The server reads the same file as the learner, and works out the same tables."""
    agent = nearest_built_in(group_of(raw, "algorithm"), "dataset" in raw)
    config = read_loosely(merge(table_defaults(agent.table, raw), raw)).replay
    return with_side_tables(config, agent.plan)
