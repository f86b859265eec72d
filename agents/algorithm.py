"""`Algorithm`, the short way to a new loss for the actor-critic, as an adapter onto `Agent`."""

import abc
from typing import Any

from torch import Tensor, nn

from ..core.imports import check_arguments, import_class
from .actor_critic import ActorCritic, Frozen, Prediction, Predictor, forget_stale_values
from .agent import Agent, Loss, UpdateContext, fit
from .dqn.policy import ActionValues, action_values
from .format1 import AlgorithmConfig
from .trajectories import Steps, Trajectories


class Trainer:
    """What an `Algorithm` trains through.

    Every rank must make the same calls to `fit`, `standardize` and `importance_weights`.
    """

    def __init__(self, network: ActorCritic, config: AlgorithmConfig) -> None:
        self.config: Any = config
        self.entropy_weight = 0.0
        """Where its schedule stands."""
        self.updates = 0
        """Before this one."""
        self._network = network
        self._context: UpdateContext

    def begin(self, context: UpdateContext) -> None:
        """Headrace calls it before each update."""
        self._context = context
        self.updates = context.updates
        self.entropy_weight = context.value_of(self.config.entropy_weight)

    def predict(self, batch: Trajectories, steps: Steps, bootstrap: bool = False) -> Prediction:
        """`bootstrap` asks for `next_values`, and needs whole trajectories."""
        return Predictor(self._network, self._context).predict(batch, steps, bootstrap)

    def review(self, batch: Trajectories) -> Prediction:
        """The prediction for every step, as (B, T), with `next_values` and no gradient."""
        return Predictor(self._network, self._context).review(batch)

    def action_values(
        self, batch: Trajectories, steps: Steps, frozen: Frozen | None = None
    ) -> tuple[ActionValues, ActionValues]:
        """At each step of whole trajectories, and with no gradient at what follows each."""
        network = frozen.network if frozen else self._network
        return action_values(Predictor(network, self._context), batch, steps)

    def freeze(self) -> Frozen:
        """A copy of the network. As an attribute of the algorithm, it is checkpointed."""
        return Frozen(self._network)

    def importance_weights(self, batch: Trajectories) -> Tensor:
        """(B, T). They undo prioritized sampling, and the largest over all ranks is 1."""
        exponent = self._context.value_of(self.config.importance_exponent)
        return self._context.importance_weights(batch, exponent)

    def standardize(self, values: Tensor) -> Tensor:
        """To a mean of 0 and a deviation of 1 over all ranks."""
        return self._context.standardize(values)

    def fit(self, loss: Loss, whole_trajectories: bool = False) -> None:
        """Takes an optimiser step on each minibatch of each epoch.

        `loss` returns named tensors with an entry for each step that it is given. The mean of
        `loss` is minimised, the mean of `kl` is held to `max_kl`, and all means are logged.
        """
        fit(self._context, self.config, loss, self.config.max_kl, whole_trajectories)


class Algorithm(nn.Module, abc.ABC):
    """A loss of the user's own for the actor-critic.

    Its own parameters are trained with the network's. They and its buffers are checkpointed.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.trainer = trainer

    @abc.abstractmethod
    def update(self, batch: Trajectories) -> None:
        """Learns from this rank's batch, by calling `trainer.fit`."""


class AlgorithmAgent(Agent[ActorCritic, AlgorithmConfig]):
    def __init__(self, policy: ActorCritic, config: AlgorithmConfig) -> None:
        super().__init__(policy, config)
        own = import_class(config.type, Algorithm, "algorithm.type")
        self._trainer = Trainer(policy, config)
        check_arguments(own, self._trainer.config.args, "algorithm.args")
        self.algorithm = own(self._trainer, **self._trainer.config.args)

    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        forget_stale_values(batch)
        self._trainer.begin(context)
        self.algorithm.update(batch)

    def held_out_loss(self, batch: Trajectories, context: UpdateContext) -> Tensor:
        return -Predictor(self.policy, context).review(batch).log_probs

    def checkpoint_name(self, name: str) -> str:
        return name if name.startswith("algorithm.") else super().checkpoint_name(name)
