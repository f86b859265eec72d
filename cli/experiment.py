"""An experiment: every setting of a run, checked before anything starts."""

import io
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator
from ruamel.yaml import YAML

from ..core.env_config import EnvConfig
from ..core.settings import Count, Settings, Whole
from ..core.spaces import Spaces
from ..core.validation import validate
from ..learner.config import AlgorithmConfig, CheckpointConfig, Job, LearnerConfig
from ..learner.curriculum import Curriculum, Stage
from ..policy.spec import TABLE, ActorConfig, NetworkConfig, RunSpec
from ..replay.config import ReplayConfig
from .sources import Raw

_CLIP = AlgorithmConfig().clip


class Experiment(Settings):
    format: Literal[1] = 1
    env: EnvConfig
    curriculum: tuple[Stage, ...] = ()
    steps: Count = 1_000_000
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
        self._check_table()
        if self.algorithm.type == "impala" and self.algorithm.clip != _CLIP:
            raise ValueError("algorithm.clip does not apply to impala")
        return self

    def _check_batch(self) -> None:
        algorithm, unroll, ranks = self.algorithm, self.actor.unroll, self.learner.count
        if algorithm.batch_steps % (unroll * ranks):
            raise ValueError(
                f"algorithm.batch_steps ({algorithm.batch_steps}) must be a multiple of "
                f"actor.unroll ({unroll})" + (f" times learner.count ({ranks})" * (ranks > 1))
            )
        in_order = algorithm.type == "impala" or self.network.memory != "none"
        if in_order and algorithm.minibatch_steps % unroll:
            raise ValueError(
                "with impala or a memory, minibatches are whole trajectories: make "
                f"algorithm.minibatch_steps a multiple of actor.unroll ({unroll})"
            )

    def _check_table(self) -> None:
        steps = self.algorithm.batch_steps
        items = steps // self.actor.unroll
        if (table := self.replay.all_tables.get(TABLE)) is None:
            raise ValueError(f"training needs a table named {TABLE!r} in replay.tables")
        if table.sample_limit != 1:
            raise ValueError("each trajectory is used once: set replay.max_times_sampled to 1")
        if table.min_size > (share := items // self.learner.count):
            raise ValueError(f"replay.min_size must be at most a rank's share of a batch, {share}")
        for bound, needed in (("max_steps", steps), ("max_items", items)):
            if (getattr(table, bound) or needed) < needed:
                raise ValueError(f"a batch can never fit: raise replay.{bound} to {needed} or more")

    def to_yaml(self) -> str:
        text, yaml = io.StringIO(), YAML()
        yaml.dump(self.model_dump(mode="json"), text)
        return text.getvalue()

    def stage_envs(self) -> list[EnvConfig]:
        curriculum = Curriculum(self.curriculum)
        return [curriculum.env_at(stage, self.env) for stage in range(len(self.curriculum) + 1)]

    def spec(self, spaces: Spaces) -> RunSpec:
        return RunSpec(
            env=self.env,
            spaces=spaces,
            network=self.network,
            actor=self.actor,
            gamma=self.algorithm.gamma,
            seed=self.seed,
        )

    def job(self, spaces: Spaces, folder: Path, resume: bool = False) -> Job:
        return Job(
            spec=self.spec(spaces),
            algorithm=self.algorithm,
            learner=self.learner,
            checkpoint=self.checkpoint,
            curriculum=Curriculum(self.curriculum),
            steps=self.steps,
            target_return=self.target_return,
            folder=folder,
            resume=resume,
        )


class _ForReplay(Experiment):
    """The server reads the same file, so a misspelt key is caught, but needs no environment."""

    env: EnvConfig = EnvConfig(id="")

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        return self


def replay_config(raw: Raw) -> ReplayConfig:
    """Leaves out the groups that can be checked only with the environment's defaults."""
    own = {key: value for key, value in raw.items() if key not in ("algorithm", "network")}
    return validate(_ForReplay, own).replay
