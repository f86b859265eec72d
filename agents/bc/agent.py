"""Behaviour cloning maximises the likelihood of a dataset's actions."""

from torch import Tensor

from ...nets.tensors import Tensors
from ..actor_critic import ActorCritic, Predictor
from ..agent import Agent, UpdateContext, fit
from ..trajectories import Steps, Trajectories
from .config import BcConfig


class Bc(Agent[ActorCritic, BcConfig]):
    """This agent clones the behaviour in a dataset.

    loss = -log pi(a|s)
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

        fit(context, self.config, loss)

    def held_out_loss(self, batch: Trajectories, context: UpdateContext) -> Tensor:
        return -Predictor(self.policy, context).evaluate(batch).log_probs
