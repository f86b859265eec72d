"""This module has the settings that all agents share. It does not import torch."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_serializer, model_validator

from ..core.settings import Count, Fraction, NonNegativeInt, NotNegative, Positive, Raw, Settings
from ..core.spaces import Spaces
from ..nets.config import NetworkConfig

TABLE = "default"
REPORTS = "reports"
"""With a replay buffer, actors report their steps and episodes in this table.

The learner cannot count them from trajectories, which it may sample many times or never.
"""
DEMONSTRATIONS = "demonstrations"
"""This table holds an off-policy run's demonstrations, and never evicts one."""
ORDERS = "orders"
"""The learner requests a dataset's episodes in this table, and any free feeder reads them."""


@dataclass(frozen=True)
class DataPlan:
    """A data plan names the kind of data that an agent learns from."""

    name: str
    is_on_policy: bool = False
    """On-policy data must be fresh, so stale trajectories and a collapsed entropy are faults."""
    is_replayed: bool = False
    """Replayed trajectories stay in the table, are sampled many times, and survive a resume."""
    recorder: Literal["unrolls", "episodes"] = "unrolls"
    """Actors cut a rollout either into trajectories of one length or into whole episodes."""


QUEUE = DataPlan("queue", is_on_policy=True)
"""A queue gives each trajectory once, while it is fresh. On-policy agents use it."""
BUFFER = DataPlan("buffer", is_replayed=True)
"""A replay buffer gives each trajectory many times. Off-policy agents use it."""
DATASET = DataPlan("dataset", recorder="episodes")
"""A dataset gives recorded episodes, and no policy acts."""


def table_of_rank(rank: int) -> str:
    """Returns a rank's table in lockstep, where chance must not decide which rank gets what."""
    return f"rank-{rank}" if rank else TABLE


def table_of_policy(name: str) -> str:
    """Returns a policy's table, in a game that has several policies."""
    return f"policy-{name}"


class Schedule(Settings):
    """A schedule moves from `start` to `end` as the run trains. With no `end`, it is constant."""

    start: NotNegative
    """The schedule begins at this value."""
    end: NotNegative | None = None
    """The schedule ends at this value."""
    steps: Count | None = None
    """The schedule reaches `end` after this many steps. The default is the run's step limit."""
    after: NonNegativeInt = 0
    """The schedule stays at `start` until this step. `Run.train_more` restarts a schedule so."""
    shape: Literal["linear", "cosine", "exponential"] = "linear"
    """The value follows this curve from `start` to `end`."""

    @model_validator(mode="after")
    def _can_be_followed(self) -> Self:
        if self.end is None and (self.steps or self.after or self.shape != "linear"):
            raise ValueError("a schedule needs an end")
        if self.shape == "exponential" and not (self.start and self.end):
            raise ValueError("an exponential schedule cannot start or end at 0")
        return self

    @model_serializer
    def _as_written(self) -> Any:
        return self.start if self.end is None else {k: v for k, v in self if k != "after" or v}

    @property
    def peak(self) -> float:
        return max(self.start, self.end or 0)

    def at(self, steps: int, limit: int) -> float:
        """Returns the value after `steps` environment steps, in a run of `limit` steps."""
        if self.end is None:
            return self.start
        progress = min(1.0, max(0, steps - self.after) / max(1, (self.steps or limit) - self.after))
        if self.shape == "exponential":
            return self.start * math.pow(self.end / self.start, progress)
        if self.shape == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return self.start * (1 - progress) + self.end * progress


def _constant(value: Any) -> Any:
    return value if isinstance(value, dict | Schedule) else {"start": value}


NumberOrSchedule = Annotated[Schedule, BeforeValidator(_constant)]
"""A setting of this type takes a number or a schedule. `UpdateContext.value_of` reads it."""


class Extra(NamedTuple):
    """An extra is a tensor that a policy records. This gives its dtype and one step's shape."""

    dtype: str = "float32"
    shape: tuple[int, ...] = ()


class BaseConfig(Settings):
    """These settings describe an earlier run's policy, which a new policy holds and corrects."""

    algorithm: Raw
    """The earlier run had these settings under `algorithm`."""
    network: Raw
    """The earlier run had these settings under `network`."""
    actions: Raw
    """The earlier run had this action space."""


class AgentConfig(Settings):
    """An agent's config declares its settings, its defaults and the data that it learns from.

    Each field is a key under `algorithm`, which pydantic validates. A subclass adds fields, and may
    override the class variables, `defaults`, `check` and `extras`.
    """

    plan: ClassVar[DataPlan] = QUEUE
    """The agent learns from a `QUEUE`, a `BUFFER` or a `DATASET`."""
    table: ClassVar[Raw] = {}
    """These are defaults under `replay`. They cannot depend on the spaces, which servers lack."""
    whole_trajectories: ClassVar[bool] = False
    """If this is true, minibatches are whole trajectories even without a recurrent core."""
    policy_kind: ClassVar[str | None] = None
    """`start_from` needs a run with the same kind of policy. The default is the agent's name."""
    has_own_critic: ClassVar[bool] = False
    """This is true if the critic takes no part in acting, so it may see `network.critic_only`."""

    type: str
    """The type is `ppo`, `ppg`, `impala`, `sac`, `dqn`, `bc`, or your agent's `module:Class`."""
    like: str | None = None
    """A user's own agent gets the same kind of replay tables as the built-in agent named here."""
    batch_steps: Count = 1024
    """One update trains on this many steps, summed over all ranks.

    It must be a multiple of `minibatch_steps`, and of `actor.unroll` times the number of ranks.
    """
    minibatch_steps: Count = 256
    """One optimiser step trains on this many steps, summed over all ranks.

    With IMPALA, DQN or a recurrent core, it must be a multiple of `actor.unroll`.
    """
    epochs: Count = 1
    """An update makes this many passes over its batch."""
    learning_rate: NumberOrSchedule = Schedule(start=1e-3)
    """This is Adam's learning rate."""
    optimizer: Literal["adam", "adamw", "muon"] = "adam"
    """With `muon`, Adam still trains output layers, embeddings and vectors."""
    muon_scale: Positive = 10.0
    """Muon's rate is this multiple of `learning_rate`. The Adam beside it uses the plain rate."""
    weight_decay: NotNegative | None = None
    """Weight decay applies to matrices. Null means 0.01 with `adamw`, and otherwise 0."""
    gamma: Fraction = 0.99
    """Rewards are discounted by this factor for each step."""
    max_gradient_norm: Positive = 0.5
    """Each optimiser's gradient is clipped to this norm."""
    normalize_rewards: bool = False
    """This divides rewards by the running standard deviation of the discounted return.

    That return has a discount of at most 0.99, and the result is clipped to between -10 and 10.
    """
    recency_exponent: Annotated[NotNegative, Field(le=8)] = 0.0
    """A prioritized buffer favours new trajectories: priorities grow with this power of the time.

    The time is the update at which a trajectory was collected. Importance weights do not undo this.
    """

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.batch_steps % self.minibatch_steps:
            raise ValueError(
                f"batch_steps ({self.batch_steps}) must be a multiple of "
                f"minibatch_steps ({self.minibatch_steps})"
            )
        if self.weight_decay and self.optimizer == "adam":
            raise ValueError("adam has no weight_decay: set optimizer to adamw or muon")
        if self.normalize_rewards and self.plan == DATASET:
            raise ValueError(f"normalize_rewards must be false for {self.type}")
        if self.recency_exponent and not self.plan.is_replayed:
            raise ValueError(f"recency_exponent is for a replay buffer, and {self.type} has none")
        return self

    @property
    def minibatches(self) -> int:
        """Returns the number of minibatches in one epoch."""
        return self.batch_steps // self.minibatch_steps

    @property
    def needs_acting_values(self) -> bool:
        """Returns whether trajectories must hold the actor's `value` and `next_value`."""
        return False

    @classmethod
    def defaults(cls, spaces: Spaces) -> Raw:
        """Returns the defaults that suit these spaces. The user's own settings override them.

        They are nested as in an experiment file, and may be in any group: `{"actor": {"envs": 4}}`.
        """
        if spaces.has_planes:
            return {"network": {"type": "nature" if spaces.has_large_images else "grid"}}
        return {}

    @classmethod
    def allows_critic_only(cls) -> bool:
        """Returns whether the policy can act without `network.critic_only`.

        DQN and behaviour cloning have no critic to give those observations to, and ignore them.
        """
        return cls.has_own_critic or issubclass(cls, ActorCriticConfig)

    def check(self, spaces: Spaces, network: NetworkConfig) -> None:
        """Raises ConfigError for a task or a network that the agent cannot train."""

    def extras(self, spaces: Spaces) -> dict[str, Extra]:
        """Returns the names, dtypes and shapes of the `Decision.extras` that trajectories hold.

        The agent finds them in `Trajectories.fields`, as (B, T, *shape).
        """
        return {}


class ActorCriticConfig(AgentConfig):
    """Agents whose policy is an `ActorCritic` derive their settings from this class."""

    policy_kind: ClassVar[str | None] = "actor-critic"


class PolicyGradientConfig(ActorCriticConfig):
    """PPO, PPG and IMPALA share these settings."""

    has_own_critic: ClassVar[bool] = True

    epochs: Count = 4
    normalize_rewards: bool = True
    gae_lambda: Fraction = 0.95
    """This is the trace decay of GAE and of V-trace."""
    entropy_weight: NumberOrSchedule = Schedule(start=0.01)
    """This weights the entropy bonus, which is summed over the action heads."""
    value_weight: NotNegative = 0.5
    """This weights the value loss, which is half the squared error."""
    max_kl: Positive | None = None
    """An update stops taking steps once a minibatch's approximate KL divergence exceeds this.

    PPO measures it from the weights that gave its values, and IMPALA from the behaviour policy.
    """
