"""An experiment: every setting of a run, checked before anything starts."""

import io
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator
from ruamel.yaml import YAML

from ..core.errors import ConfigError
from ..core.extras import require_training
from ..core.settings import Count, Settings, Whole
from ..core.spaces import Spaces
from ..core.validation import validate
from ..learner.config import Job, LearnerConfig, PpoConfig
from ..policy.spec import TABLE, ActorConfig, EnvConfig, NetworkConfig, RunSpec
from ..replay.config import ReplayConfig
from .sources import Raw, merge

# The declared defaults suit vectors. These lie over them where observations are images.
IMAGE_DEFAULTS: Raw = {
    "network": {"type": "nature"},
    "actor": {"envs": 32},
    "ppo": {"batch_steps": 2048, "epochs": 2, "learning_rate": 5e-4, "gae_lambda": 0.9},
}
_SMALLEST_NATURE_IMAGE = 36


class Experiment(Settings):
    format: Literal[1] = 1
    env: EnvConfig
    steps: Count = 1_000_000
    target_return: float | None = None
    """Stop when the mean return of the last 100 episodes reaches this."""
    seed: Whole = 0
    network: NetworkConfig = NetworkConfig()
    actor: ActorConfig = ActorConfig()
    ppo: PpoConfig = PpoConfig()
    learner: LearnerConfig = LearnerConfig()
    replay: ReplayConfig = ReplayConfig()

    @model_validator(mode="after")
    def _a_batch_can_be_made(self) -> Self:
        batch, unroll = self.ppo.batch_steps, self.actor.unroll
        if batch % unroll:
            raise ValueError(
                f"ppo.batch_steps ({batch}) must be a multiple of actor.unroll ({unroll})"
            )
        if (table := self.replay.all_tables.get(TABLE)) is None:
            raise ValueError(f"training needs a table named {TABLE!r} in replay.tables")
        if table.sample_limit != 1:
            raise ValueError("PPO uses each trajectory once: set replay.max_times_sampled to 1")
        if table.min_size > batch // unroll:
            raise ValueError(f"replay.min_size must be at most a batch, {batch // unroll}")
        for bound, needed in (("max_steps", batch), ("max_items", batch // unroll)):
            if (getattr(table, bound) or needed) < needed:
                raise ValueError(f"a batch can never fit: raise replay.{bound} to {needed} or more")
        return self

    def to_yaml(self) -> str:
        text, yaml = io.StringIO(), YAML()
        yaml.dump(self.model_dump(mode="json"), text)
        return text.getvalue()

    def job(self, spaces: Spaces, folder: Path) -> Job:
        spec = RunSpec(
            env=self.env,
            spaces=spaces,
            network=self.network,
            actor=self.actor,
            gamma=self.ppo.gamma,
            seed=self.seed,
        )
        return Job(spec, self.ppo, self.learner, self.steps, self.target_return, folder)


class _ForReplay(Experiment):
    """The server reads the same file, so a misspelt key is caught, but needs no environment."""

    env: EnvConfig = EnvConfig(id="")

    @model_validator(mode="after")
    def _a_batch_can_be_made(self) -> Self:
        return self


def replay_config(raw: Raw) -> ReplayConfig:
    own = {key: value for key, value in raw.items() if key not in ("ppo", "actor")}
    return validate(_ForReplay, own).replay


def resolve(raw: Raw) -> tuple[Experiment, Spaces]:
    """Fills in the defaults that suit the environment's spaces."""
    if "env" not in raw:
        replay_config(raw)  # a misspelt `env` is the likelier mistake
        raise ConfigError("Say what to train: a preset such as cartpole, a YAML file, or --env ID.")
    env = validate(EnvConfig, raw["env"], "env")
    require_training()
    from ..envs.registry import find_spaces

    spaces = find_spaces(env.id, env.args)
    experiment = validate(Experiment, merge(IMAGE_DEFAULTS, raw) if spaces.is_image else raw)
    network, shape = experiment.network.type, spaces.observation_shape
    if network != "mlp" and not spaces.is_image:
        raise ConfigError(f"{env.id} has no uint8 images for a CNN. Set network.type to mlp.")
    if network == "nature" and min(shape[:2]) < _SMALLEST_NATURE_IMAGE:
        raise ConfigError(
            f"Images of {shape[0]}x{shape[1]} are too small for the Nature CNN. "
            "Set network.type to impala or mlp."
        )
    return experiment, spaces
