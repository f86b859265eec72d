"""An experiment: every setting of a run, checked before anything starts."""

import io
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator
from ruamel.yaml import YAML

from ..agents.spec import ActorConfig, DatasetSpec, QSpec, RunSpec
from ..core.env_config import EnvConfig
from ..core.settings import Count, Settings, Whole
from ..core.spaces import Spaces
from ..core.validation import validate
from ..nets.config import NetworkConfig
from ..offline.config import DatasetConfig
from ..offline.dataset import Dataset
from ..replay.config import ReplayConfig
from .curriculum import Curriculum, Stage
from .job import AlgorithmConfig, CheckpointConfig, Job, LearnerConfig
from .sources import Raw, merge
from .tables import check_table, kind_of, table_defaults, with_side_tables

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
    algorithm: AlgorithmConfig = AlgorithmConfig()
    learner: LearnerConfig = LearnerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    replay: ReplayConfig = ReplayConfig()

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        self._check_batch()
        self._check_dataset()
        kind, steps = self.algorithm.kind, self.algorithm.batch_steps
        check_table(self.replay, kind, steps, steps // self.actor.unroll, self.learner.count)
        return self

    def _check_dataset(self) -> None:
        if not self.dataset:
            if self.algorithm.kind == "bc":
                raise ValueError("behaviour cloning needs dataset.path")
        elif self.algorithm.kind != "bc":
            raise ValueError("only behaviour cloning trains on a dataset: set algorithm.type to bc")
        elif self.curriculum or self.target_return is not None:
            raise ValueError("a dataset gives no returns: remove curriculum and target_return")

    def _check_batch(self) -> None:
        algorithm, unroll, ranks = self.algorithm, self.actor.unroll, self.learner.count
        if algorithm.batch_steps % (unroll * ranks):
            raise ValueError(
                f"algorithm.batch_steps ({algorithm.batch_steps}) must be a multiple of "
                f"actor.unroll ({unroll})" + (f" times learner.count ({ranks})" * (ranks > 1))
            )
        in_order = algorithm.type in ("impala", "dqn") or self.network.memory != "none"
        if in_order and algorithm.minibatch_steps % unroll:
            raise ValueError(
                "with impala, dqn or a memory, minibatches are whole trajectories: make "
                f"algorithm.minibatch_steps a multiple of actor.unroll ({unroll})"
            )

    @property
    def title(self) -> str:
        return self.dataset.path if self.dataset else self.env.id

    def to_yaml(self) -> str:
        text, yaml = io.StringIO(), YAML()
        yaml.dump(self.model_dump(mode="json"), text)
        return text.getvalue()

    def stage_envs(self) -> list[EnvConfig]:
        curriculum = Curriculum(self.curriculum)
        return [curriculum.env_at(stage, self.env) for stage in range(len(self.curriculum) + 1)]

    def spec(self, spaces: Spaces) -> RunSpec:
        algorithm, q, size = self.algorithm, None, None
        if algorithm.kind == "dqn":
            q = QSpec(n_step=algorithm.n_step, exploration=algorithm.exploration)
        if self.dataset:
            data = Dataset(self.dataset.path)
            held_out = self.dataset.held_out_of(data.episodes)
            size = DatasetSpec(episodes=data.episodes, steps=data.steps, held_out=held_out)
        return RunSpec(
            env=self.env,
            spaces=spaces,
            network=self.network,
            actor=self.actor,
            gamma=self.algorithm.gamma,
            seed=self.seed,
            sends_values=algorithm.correction == "adaptive",
            q=q,
            dataset=size,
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


class _ForReplay(Experiment):
    """The server reads the same file, so a misspelt key is caught, but needs no environment."""

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        return self


def replay_config(raw: Raw) -> ReplayConfig:
    """Leaves out the groups that can be checked only with the environment's defaults."""
    own = {key: value for key, value in raw.items() if key not in ("algorithm", "network")}
    config = validate(_ForReplay, merge(table_defaults(raw) | {"env": {"id": NO_ENV}}, own)).replay
    return with_side_tables(config, kind_of(raw))
