"""A policy acts, an agent learns, and the learner gives each update a context.

This module defines those three interfaces. In shapes, B is the number of trajectories, T their
length, and N a number of environments or of single steps.
"""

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
"""A loss function maps some steps to named terms, each with an entry for each step.

The optimiser minimises the mean of the term `loss`, and the mean of every term is logged.
"""


class Decision(NamedTuple):
    """A decision holds what a policy chose in each of N environments."""

    actions: Tensors
    """The actions are (N, ...), by the name of their head. Continuous ones run from -1 to 1."""
    log_probs: Tensor
    """The log-probabilities of those actions are (N,), summed over the heads."""
    state: Tensor | None = None
    """The next recurrent state is (N, state size) if `network.memory` is set, and None if not."""
    extras: Mapping[str, Tensor] = {}
    """The extras are other (N, ...) tensors to record.

    Trajectories hold those that `AgentConfig.extras` names. If one is named `value`, the actor also
    records its `next_value`.
    """


class Policy(nn.Module, abc.ABC):
    """A policy is the part of an agent that acts. Only its weights go to actors and evaluation.

    A subclass builds its networks in `__init__(spec)` and implements `act`. `self.spaces` describes
    the observations and action heads, and `self.config` is the agent's `AgentConfig`.
    """

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        self.spaces = spec.spaces
        self.config: Any = agent_config(spec)
        self.inputs = Inputs(spec.spaces, spec.env.frame_stack, spec.network)
        """`inputs` converts observations to what networks take. The learner keeps it up to date.

        It holds the running statistics for `network.normalize_observations`.
        """

    @abc.abstractmethod
    def act(self, observations: Tensors, state: Tensor | None, greedy: bool) -> Decision:
        """Chooses an action in each of N environments.

        Args:
            observations: (N, ...) tensors by name, with frames stacked. Action masks are among
                them, as `mask` or `mask.HEAD`, and the policy must apply them itself.
            state: (N, state size), the recurrent state, or None if `network.memory` is not set.
            greedy: whether to take the best action, with no exploration.
        """

    def critic_parameters(self) -> list[nn.Parameter]:
        """Returns those of the policy's parameters that do not affect its actions.

        They learn at the full rate while a run that has `start_from` holds the others back. By
        default they are those of the attributes whose names begin with `value_` or `critic`.
        """
        return [w for name, w in self.named_parameters() if name.startswith(("value_", "critic"))]

    def exploration(self, envs: int, ticket: int) -> tuple[Tensors, range]:
        """Returns one actor's exploration settings, and the environments whose returns it reports.

        The settings are (envs, ...) tensors, such as an epsilon for each environment. In training,
        `act` finds them among its observations.

        Args:
            envs: the number of environments in the actor.
            ticket: a number that is different for each actor.
        """
        return {}, range(envs)

    def priorities(self, unroll: Tensors) -> Tensor | None:
        """Returns the priorities, (B,), with which new trajectories enter a replay buffer.

        The default of None gives each a priority of 1.

        Args:
            unroll: (B, T, ...) tensors by field name: `reward`, `terminated`, `truncated`, the
                actions and the extras, but no observations.
        """
        return None


class Optimizer(Protocol):
    """An optimiser needs only this part of the interface of `torch.optim.Optimizer`."""

    defaults: dict[str, Any]
    param_groups: list[dict[str, Any]]

    @property
    def state(self) -> Mapping[Tensor, Any]: ...

    def step(self) -> Any: ...


class UpdateContext(Protocol):
    """The learner gives each update a context, through which the agent takes optimiser steps.

    The context combines gradients over ranks, splits minibatches into chunks that fit in memory,
    clips gradients and skips non-finite ones. Every rank must make the same calls in the same
    order, so never branch on the data.
    """

    updates: int
    """This many updates came before the current one."""
    chunk_steps: int
    """A forward pass should take no more than this many steps at once."""

    def value_of(self, schedule: Schedule) -> float:
        """Returns the value that a schedule has in this update."""

    def minibatches(self, whole_trajectories: bool = False) -> Iterator[Steps]:
        """Yields this rank's steps of each minibatch, for `algorithm.epochs` passes over the batch.

        A minibatch is made of single steps, unless the network is recurrent or `whole_trajectories`
        is true, here or in the agent's config.
        """

    def epoch(self, batch: Trajectories) -> Iterator[Steps]:
        """Yields the minibatches of one pass over `batch`, which may be from an earlier update."""

    def step(
        self,
        optimizer: str,
        loss: Loss,
        steps: Steps,
        veto: Callable[[Tensors], Tensor] | None = None,
    ) -> None:
        """Takes one optimiser step on the clipped gradient of the mean loss over all ranks.

        A parameter that the loss does not reach stays as it is. The step is skipped if the gradient
        is not finite. With `learner.cuda_graph`, a `loss` that is passed again in the same update
        is replayed from the graph, and not called.

        Args:
            optimizer: one of the names that `Agent.optimizers` returned.
            loss: maps steps to named terms, each (n, length) or flattened to (N,). It may be called
                on one chunk of `steps` at a time. The term `loss` is minimised, and all are logged.
            steps: the minibatch.
            veto: takes the mean of each term over all ranks, and returns a boolean scalar tensor.
                If that is true, the step is skipped.
        """

    def standardize(self, values: Tensor, floor: float = 0.0) -> Tensor:
        """Standardises `values` with the mean and standard deviation of all ranks.

        result = (values - mean) / max(std, floor)
        """

    def importance_weights(self, batch: Trajectories, exponent: float) -> Tensor:
        """Returns the weights, (B, T), that correct for prioritized sampling.

        w = P(trajectory)^-exponent, scaled so that the largest over all ranks is 1
        """

    def check_stop(self) -> None:
        """Raises if the process was asked to stop. Call it during long work outside `step`."""


PolicyT = TypeVar("PolicyT", bound=Policy)
ConfigT = TypeVar("ConfigT", bound=AgentConfig)


class Agent(nn.Module, abc.ABC, Generic[PolicyT, ConfigT]):
    """An agent holds a policy and all that trains it, such as critics and target networks.

    A subclass sets `policy_type` and `config_type`, builds its other networks in `__init__`, and
    implements `update`. Its parameters, buffers and optimisers are checkpointed.
    """

    policy_type: ClassVar[type[Policy]]
    config_type: ClassVar[type[AgentConfig]] = AgentConfig

    def __init__(self, policy: PolicyT, config: ConfigT) -> None:
        super().__init__()
        self.policy = policy
        self.config = config

    def optimizers(self, learning_rate: float) -> Mapping[str, Optimizer]:
        """Returns the optimisers by name. The default is one, `main`, for all parameters.

        The learner calls this once, when the agent is on its device.

        Args:
            learning_rate: the highest value that `algorithm.learning_rate` reaches. If that setting
                is a schedule, each optimiser's own rate follows it in proportion.
        """
        return {"main": self.make_optimizer(self.parameters(), learning_rate)}

    def make_optimizer(self, parameters: Iterable[Tensor], learning_rate: float) -> Optimizer:
        """Returns an optimiser of the kind that `algorithm.optimizer` names."""
        return make_optimizer(
            self.config, self.policy.inputs.config, self, parameters, learning_rate
        )

    @abc.abstractmethod
    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        """Learns from this rank's batch of B trajectories of T steps, by calling `context.step`."""

    def held_out_loss(self, batch: Trajectories, context: UpdateContext) -> Tensor | None:
        """Returns the validation loss, (B, T), on held-out episodes of a dataset, or None.

        Each rank evaluates different episodes, independently of the others.
        """
        return None

    def checkpoint_name(self, name: str) -> str:
        """Returns the name under which a checkpoint stores one of the parameters or buffers."""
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
    """Returns the spec's `algorithm` settings as an instance of the agent's config class."""
    return agent_class(spec.agent_type).config_type.model_validate(spec.agent)


def fit(
    context: UpdateContext,
    config: AgentConfig,
    loss: Loss,
    max_kl: float | None = None,
    whole_trajectories: bool = False,
) -> None:
    """Takes a step of the optimiser `main` on each minibatch of each epoch.

    Args:
        context: the context of this update.
        config: the agent's settings.
        loss: the loss function, as `UpdateContext.step` takes it.
        max_kl: if set, no more steps are taken once the mean of the term `kl` exceeds it.
        whole_trajectories: whether minibatches must be whole trajectories.
    """
    is_over_kl_limit: Tensor | bool = False

    def veto(means: Tensors) -> Tensor:
        nonlocal is_over_kl_limit
        kl = means.get("kl", torch.zeros_like(means["loss"]))
        is_over_kl_limit |= kl > (max_kl or 0)  # in place, which a CUDA graph repeats
        return is_over_kl_limit

    for count, steps in enumerate(context.minibatches(whole_trajectories), start=1):
        context.step("main", loss, steps, veto if max_kl else None)
        # Reading the flag waits for the GPU, so that is done once an epoch.
        if count % config.minibatches == 0 and is_over_kl_limit:
            break
