"""Behaviour cloning maximises the likelihood of a dataset's actions."""

import math

from torch import Tensor

from ...nets.tensors import Tensors
from ..actor_critic import ActorCritic, Predictor
from ..agent import Agent, UpdateContext
from ..trajectories import Steps, Trajectories
from .config import BcConfig

_STD_RATE_FACTOR = 10
"""Log standard deviations learn this much faster than weights, as they have much further to go."""
_MIN_LOG_STD = math.log(0.01)
"""Without a floor, an action that is easy to fit would get all of the gradient."""


class Bc(Agent[ActorCritic, BcConfig]):
    """This agent clones the behaviour in a dataset.

    loss = -log pi(a|s)

    For continuous actions, that fits the standard deviation too.
    """

    policy_type = ActorCritic
    config_type = BcConfig

    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        predictor = Predictor(self.policy, context)

        def loss(steps: Steps) -> Tensors:
            prediction = predictor.predict(batch, steps)
            return {
                "loss": -prediction.log_probs,
                "policy_loss": -prediction.log_probs,
                **prediction.entropies,
            }

        log_stds = [parameter.detach() for parameter in self.policy.log_deviations]
        for steps in context.minibatches():
            before = [log_std.clone() for log_std in log_stds]
            context.step("main", loss, steps)
            for log_std, old in zip(log_stds, before, strict=True):
                log_std.add_(log_std - old, alpha=_STD_RATE_FACTOR - 1).clamp_(min=_MIN_LOG_STD)

    def held_out_loss(self, batch: Trajectories, context: UpdateContext) -> Tensor:
        return -Predictor(self.policy, context).evaluate(batch).log_probs
