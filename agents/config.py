"""What every agent's settings have. This module does not import torch."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, model_serializer, model_validator

from ..core.settings import Count, Fraction, NotNegative, Positive, Raw, Settings
from ..core.spaces import Spaces
from ..nets.config import NetworkConfig

TABLE = "default"
REPORTS = "reports"
"""Where trajectories are sampled many times or never, actors count steps and episodes here."""
ORDERS = "orders"
"""The episodes of a dataset that the learner wants, for whichever feeder is free."""


@dataclass(frozen=True)
class DataPlan:
    """The kind of data that an agent learns from."""

    name: str
    is_on_policy: bool = False
    """Its data must be fresh, so old trajectories and a confident policy are faults."""
    is_replayed: bool = False
    """Trajectories stay in the table, are drawn many times, and outlast a resume."""
    recorder: Literal["unrolls", "episodes"] = "unrolls"
    """How a rollout is cut up for it: into trajectories of one length, or into whole episodes."""


QUEUE = DataPlan("queue", is_on_policy=True)
BUFFER = DataPlan("buffer", is_replayed=True)
DATASET = DataPlan("dataset", recorder="episodes")


def table_of_rank(rank: int) -> str:
    """In lockstep each rank has a table, so that chance does not decide which trains on what."""
    return f"rank-{rank}" if rank else TABLE


def table_of_policy(name: str) -> str:
    """In a game with several, each has its own."""
    return f"policy-{name}"


class Schedule(Settings):
    start: NotNegative
    end: NotNegative | None = None
    steps: Count | None = None
    """When it reaches `end`. Unset: at the run's step limit."""
    shape: Literal["linear", "cosine", "exponential"] = "linear"

    @model_validator(mode="after")
    def _can_be_followed(self) -> Self:
        if self.end is None and (self.steps or self.shape != "linear"):
            raise ValueError("a schedule needs an end")
        if self.shape == "exponential" and not (self.start and self.end):
            raise ValueError("an exponential schedule cannot start or end at 0")
        return self

    @model_serializer
    def _as_written(self) -> Any:
        return self.start if self.end is None else dict(self)

    @property
    def peak(self) -> float:
        return max(self.start, self.end or 0)

    def at(self, steps: int, limit: int) -> float:
        if self.end is None:
            return self.start
        done = min(1.0, steps / (self.steps or limit))
        if self.shape == "exponential":
            return self.start * math.pow(self.end / self.start, done)
        if self.shape == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return self.start * (1 - done) + self.end * done


def _constant(value: Any) -> Any:
    return value if isinstance(value, dict | Schedule) else {"start": value}


NumberOrSchedule = Annotated[Schedule, BeforeValidator(_constant)]


class Extra(NamedTuple):
    """The type and shape, for one step, of something that a policy records."""

    dtype: str = "float32"
    shape: tuple[int, ...] = ()


class AgentConfig(Settings):
    """The keys under `algorithm`, the defaults that suit a task, and the data to learn from."""

    plan: ClassVar[DataPlan] = QUEUE
    table: ClassVar[Raw] = {}
    """Defaults under `replay`. They cannot follow the spaces, which the server does not know."""
    whole_trajectories: ClassVar[bool] = False
    """Whether a minibatch is whole trajectories, not single steps, even with no memory."""
    policy_kind: ClassVar[str | None] = None
    """A run can start from another's policy if they agree in this. Unset: the agent's name."""
    has_own_critic: ClassVar[bool] = False
    """Whether a critic that takes no part in acting can be given `network.critic_only`."""

    type: str
    like: str | None = None
    """For the user's own agent: the built-in one whose kind of tables it needs."""
    batch_steps: Count = 1024
    """Steps in one update, over all ranks."""
    minibatch_steps: Count = 256
    epochs: Count = 1
    learning_rate: NumberOrSchedule = Schedule(start=1e-3)
    optimizer: Literal["adam", "adamw", "muon"] = "adam"
    muon_scale: Positive = 10.0
    """Muon's rate, as a multiple of `learning_rate`, which is that of the Adam beside it."""
    weight_decay: NotNegative | None = None
    """Of matrices. Unset: 0.01 with `adamw`, and 0 with `muon`."""
    gamma: Fraction = 0.99
    max_gradient_norm: Positive = 0.5
    normalize_rewards: bool = False
    """Divide rewards by the running deviation of the discounted return."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.batch_steps % self.minibatch_steps:
            raise ValueError(
                f"batch_steps ({self.batch_steps}) must be a multiple of "
                f"minibatch_steps ({self.minibatch_steps})"
            )
        if self.weight_decay and self.optimizer == "adam":
            raise ValueError("adam has no weight_decay: set optimizer to adamw or muon")
        if self.normalize_rewards and not self.plan.is_on_policy:
            raise ValueError(f"normalize_rewards must be false for {self.type}")
        return self

    @property
    def minibatches(self) -> int:
        return self.batch_steps // self.minibatch_steps

    @classmethod
    def defaults(cls, spaces: Spaces) -> Raw:
        """Settings of any group that suit these spaces. The user's own lie over them."""
        if spaces.has_planes:
            return {"network": {"type": "nature" if spaces.has_large_images else "grid"}}
        return {}

    def check(self, spaces: Spaces, network: NetworkConfig) -> None:
        """Raises ConfigError for a task or a network that the agent cannot train."""

    def extras(self, spaces: Spaces) -> dict[str, Extra]:
        """Which of the policy's extras go into each trajectory, by name."""
        return {}


class ActorCriticConfig(AgentConfig):
    """The settings of the agents whose policy is `ActorCritic`."""

    policy_kind: ClassVar[str | None] = "actor-critic"


class PolicyGradientConfig(ActorCriticConfig):
    has_own_critic: ClassVar[bool] = True

    epochs: Count = 4
    normalize_rewards: bool = True
    gae_lambda: Fraction = 0.95
    entropy_weight: NumberOrSchedule = Schedule(start=0.01)
    value_weight: NotNegative = 0.5
    max_kl: Positive | None = None
    """An update takes no more steps once it has moved the policy this far."""
