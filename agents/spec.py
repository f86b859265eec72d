"""The run spec: all that an actor needs to join a run. It travels with the weights."""

from typing import Literal, Self

from pydantic import ValidationError, model_validator

from ..core.env_config import EnvConfig
from ..core.errors import HeadraceError
from ..core.metadata import FINISHED, RUN_SPEC
from ..core.settings import Count, Fraction, Settings
from ..core.spaces import Spaces
from ..nets.config import Device, NetworkConfig

TABLE = "default"
REPORTS = "reports"
"""Where trajectories are sampled many times or never, actors count steps and episodes here."""
ORDERS = "orders"
"""The episodes of a dataset that the learner wants, for whichever feeder is free."""


class ActorConfig(Settings):
    count: Count = 1
    """How many actors `headrace train` starts."""
    envs: Count = 16
    """Environments in each actor."""
    unroll: Count = 32
    """Steps in a trajectory."""
    device: Device = "cpu"
    threads: Count | None = None


class Exploration(Settings):
    """The chances of a random action, which are spread log-uniformly over the environments."""

    most: Fraction = 1.0
    least: Fraction = 0.001

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if not 0 < self.least <= self.most:
            raise ValueError("least should be above 0, and not above most")
        return self


class QSpec(Settings):
    n_step: int
    exploration: Exploration


class DatasetSpec(Settings):
    episodes: int
    steps: int
    held_out: int


class RunSpec(Settings):
    format: Literal[1] = 1
    first_version: int = 1
    """Of this learner's weights. It tells a run from the last, and from itself before a resume."""
    origin: int = 1
    """The `first_version` with which the run began, before any resume."""
    first_update: int = 0
    """Where it was resumed. It gives the actors new seeds."""
    stage: int = 0
    env: EnvConfig
    """With the arguments of this stage."""
    spaces: Spaces
    network: NetworkConfig
    actor: ActorConfig
    gamma: float
    seed: int
    sends_values: bool = False
    """Whether trajectories hold the actor's values, which spares the learner a pass over them."""
    q: QSpec | None = None
    """Where the network gives action values, and learns them off-policy."""
    dataset: DatasetSpec | None = None
    """Where feeders take the actors' place."""

    @property
    def tag(self) -> int:
        """Marks the trajectories that this learner trains on. A buffer outlasts a resume."""
        return self.origin if self.q else self.first_version

    def to_metadata(self, finished: bool) -> dict[str, str]:
        return {RUN_SPEC: self.model_dump_json(), **({FINISHED: "yes"} if finished else {})}

    @classmethod
    def from_metadata(cls, metadata: dict[str, str]) -> Self:
        try:
            return cls.model_validate_json(metadata.get(RUN_SPEC, ""))
        except ValidationError:
            raise HeadraceError(
                "The weights on the replay server have no run spec that this actor can read. "
                "Publish them with `headrace learner`, of the same release as the actor."
            ) from None


def is_finished(metadata: dict[str, str]) -> bool:
    return FINISHED in metadata
