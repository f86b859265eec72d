"""The interfaces: a policy acts, an agent learns, and the learner gives each update a context."""

import abc
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from ..core.imports import import_class
from ..nets.inputs import Inputs
from ..nets.tensors import Tensors
from .config import AgentConfig, Schedule
from .optimizers import make_optimizer
from .registry import BUILT_IN
from .spec import RunSpec
from .trajectories import Steps, Trajectories

Loss = Callable[[Steps], Tensors]
"""Named tensors with an entry for each step. The mean of `loss` is minimised, and all logged."""


class Decision(NamedTuple):
    """What a policy does in each of N environments."""

    actions: Tensors
    """By head."""
    log_probs: Tensor
    """(N,), of those actions."""
    state: Tensor | None = None
    """The next recurrent state, if `network.memory` is set."""
    extras: Mapping[str, Tensor] = {}
    """Anything else to record. With a `value`, the actor also records its `next_value`."""


class Policy(nn.Module, abc.ABC):
    """The part of an agent that acts. Only its weights go to actors and to evaluation."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        self.spaces = spec.spaces
        self.config: Any = agent_config(spec)
        self.inputs = Inputs(spec.spaces, spec.env.frame_stack, spec.network)
        """From observations to what networks take. The learner keeps its normalisers current."""

    @abc.abstractmethod
    def act(self, observations: Tensors, state: Tensor | None, greedy: bool) -> Decision:
        """`observations` are (N, ...), with frames stacked and masks among them."""

    def exploration(self, envs: int, ticket: int) -> tuple[Tensors, range]:
        """For one actor: how its environments differ, and those whose returns are reported.

        The tensors are (envs, ...). In training, `act` finds them among its observations.
        """
        return {}, range(envs)

    def priorities(self, unroll: Tensors) -> Tensor | None:
        """(B,): what trajectories enter a buffer with, from their (B, T) extras and rewards."""
        return None


class Optimizer(Protocol):
    """As much of `torch.optim.Optimizer` as the learner uses."""

    defaults: dict[str, Any]
    param_groups: list[dict[str, Any]]

    @property
    def state(self) -> Mapping[Tensor, Any]: ...

    def step(self) -> Any: ...


class UpdateContext(Protocol):
    """Hides ranks, chunks and the guards. Every rank must make the same calls in the same order."""

    updates: int
    """How many came before this one."""
    chunk_steps: int
    """How many steps should go through a network at once."""

    def value_of(self, schedule: Schedule) -> float:
        """Where a schedule stands in this update."""

    def minibatches(self, whole_trajectories: bool = False) -> Iterator[Steps]:
        """This rank's part of each minibatch of each epoch."""

    def epoch(self, batch: Trajectories) -> Iterator[Steps]:
        """The minibatches of one pass over a batch, which may be an earlier update's."""

    def step(
        self,
        optimizer: str,
        loss: Loss,
        steps: Steps,
        veto: Callable[[Tensors], Tensor] | None = None,
    ) -> None:
        """One step of that optimiser, down the clipped gradient of the mean over all ranks.

        A parameter that the loss does not reach stays as it is. The step is skipped if the
        gradient is not finite, or if `veto` gives true for the means of the loss's terms.

        With `learner.cuda_graph`, a `loss` that comes again in an update is replayed, not called.
        """

    def standardize(self, values: Tensor, floor: float = 0.0) -> Tensor:
        """Less their mean over all ranks, and divided by their deviation or a larger `floor`."""

    def importance_weights(self, batch: Trajectories, exponent: float) -> Tensor:
        """(B, T). They undo prioritized sampling, and the largest over all ranks is 1."""

    def check_stop(self) -> None:
        """Raises if the process was asked to stop. For long work outside `step`."""


PolicyT = TypeVar("PolicyT", bound=Policy)
ConfigT = TypeVar("ConfigT", bound=AgentConfig)


class Agent(nn.Module, abc.ABC, Generic[PolicyT, ConfigT]):
    """A policy and all that trains it. Its parameters, buffers and optimisers are checkpointed."""

    policy_type: ClassVar[type[Policy]]
    config_type: ClassVar[type[AgentConfig]] = AgentConfig

    def __init__(self, policy: PolicyT, config: ConfigT) -> None:
        super().__init__()
        self.policy = policy
        self.config = config

    def optimizers(self, learning_rate: float) -> Mapping[str, Optimizer]:
        """By name. Is called once, when the agent is on its device.

        `learning_rate` is the highest that the setting reaches. If that is a schedule, every
        optimiser's own rate follows it in proportion.
        """
        return {"main": self.make_optimizer(self.parameters(), learning_rate)}

    def make_optimizer(self, parameters: Iterable[Tensor], learning_rate: float) -> Optimizer:
        """The kind that `algorithm.optimizer` names."""
        return make_optimizer(
            self.config, self.policy.inputs.config, self, parameters, learning_rate
        )

    @abc.abstractmethod
    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        """Learns from this rank's batch, by calling `context.step`."""

    def held_out_loss(self, batch: Trajectories, context: UpdateContext) -> Tensor | None:
        """(B, T), for episodes of a dataset that are never trained on. Each rank has its own."""
        return None

    def checkpoint_name(self, name: str) -> str:
        """What a checkpoint calls one of its parameters or buffers."""
        is_policy = name.startswith("policy.")
        return name.replace("policy", "network", 1) if is_policy else f"algorithm.{name}"


def agent_class(name: str) -> type[Agent[Any, Any]]:
    """Returns a built-in agent by its name, or the user's own by its import path."""
    if name not in BUILT_IN:
        return import_class(name, Agent, "algorithm.type")
    module = importlib.import_module(f".{name}.agent", __package__)
    found: type[Agent[Any, Any]] = getattr(module, name.capitalize())
    return found


def agent_config(spec: RunSpec) -> AgentConfig:
    return agent_class(spec.agent_type).config_type.model_validate(spec.agent)


def fit(
    context: UpdateContext,
    config: AgentConfig,
    loss: Loss,
    max_kl: float | None = None,
    whole_trajectories: bool = False,
) -> None:
    """A step on each minibatch of each epoch, until the mean of the term `kl` passes `max_kl`."""
    has_gone_too_far: Tensor | bool = False

    def veto(means: Tensors) -> Tensor:
        nonlocal has_gone_too_far
        kl = means.get("kl", torch.zeros_like(means["loss"]))
        has_gone_too_far |= kl > (max_kl or 0)  # in place, which a CUDA graph repeats
        return has_gone_too_far

    for count, steps in enumerate(context.minibatches(whole_trajectories), start=1):
        context.step("main", loss, steps, veto if max_kl else None)
        # Reading it waits for the GPU, so that is done once an epoch.
        if count % config.minibatches == 0 and has_gone_too_far:
            break
