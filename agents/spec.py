"""The run spec: all that an actor needs to join a run. It travels with the weights."""

from typing import Literal, Self

from pydantic import ValidationError

from ..core.env_config import EnvConfig
from ..core.errors import HeadraceError
from ..core.metadata import FINISHED, RUN_SPEC
from ..core.settings import Count, Extended, Few, Raw, Settings
from ..core.spaces import Spaces
from ..nets.config import Device, NetworkConfig
from . import format1
from .config import AgentConfig
from .plans import TABLE, DataPlan, table_of_policy
from .registry import config_class, nearest_built_in
from .self_play import SelfPlayConfig


class ActorConfig(Extended):
    later_fields = ("inference", "overlap")

    count: Few = 1
    """How many actors `headrace train` starts."""
    envs: Count = 16
    """Environments in each actor."""
    unroll: Count = 32
    """Steps in a trajectory."""
    inference: Literal["local", "central"] = "local"
    """Whether the policy runs in each actor, or in `headrace inference` for all of them."""
    device: Device = "cpu"
    threads: Few | None = None
    """These two are the policy's, wherever it runs."""
    overlap: bool = False
    """Step one half of the environments while the policy runs for the other."""

    @property
    def steps_of_all(self) -> int:
        """In one unroll from each actor."""
        return self.count * self.envs * self.unroll


class DatasetSpec(Settings):
    episodes: int
    steps: int
    held_out: int


class Lockstep(Settings):
    """How actors fill each batch under `learner.fixed_lag`."""

    lag: int
    unrolls: int
    """From each actor."""
    ranks: int


class RunSpec(Extended):
    later_fields = ("agent", "lockstep", "self_play")

    format: Literal[1, 2] = 1
    """2 for a run with anything that the first release cannot read."""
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
    q: Raw | None = None
    """How format 1 says that the policy is DQN's."""
    dataset: DatasetSpec | None = None
    """Where feeders take the actors' place."""
    agent: Raw | None = None
    """The settings of an agent that format 1 does not know."""
    lockstep: Lockstep | None = None
    self_play: SelfPlayConfig | None = None

    @property
    def policies(self) -> dict[str, "RunSpec"]:
        """The spec of each policy, as if its agents were alone. Outside a game it has no name."""
        groups = self.spaces.policies.items()
        return {k: self.model_copy(update={"spaces": g.spaces}) for k, g in groups} or {"": self}

    def prefix_of(self, policy: str) -> str:
        """What the names of its tensors begin with, in weights and checkpoints."""
        return f"{policy}/" if len(self.spaces.policies) > 1 else ""

    def table_of(self, policy: str) -> str:
        return table_of_policy(policy) if len(self.spaces.policies) > 1 else TABLE

    @property
    def _acting(self) -> Raw:
        return self.agent or format1.acting_settings(self.q, bool(self.dataset), self.gamma)

    @property
    def agent_type(self) -> str:
        """The name or import path of the agent whose policy acts."""
        return str(self._acting["type"])

    @property
    def plan(self) -> DataPlan:
        return nearest_built_in(self._acting).plan

    def agent_config(self) -> AgentConfig:
        """Imports the user's own agent."""
        return config_class(self.agent_type).model_validate(self._acting)

    @property
    def tag(self) -> int:
        """Marks the trajectories that this learner trains on. A buffer outlasts a resume."""
        return self.origin if self.plan.is_replayed else self.first_version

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
