"""IMPALA (Espeholt et al., 2018) is an actor-critic with V-trace, on whole trajectories."""

from ...nets.tensors import Tensors
from ..actor_critic import ActorCritic, Predictor
from ..agent import Agent, UpdateContext, fit
from ..losses import advantages_and_targets, approximate_kl, value_loss
from ..trajectories import Steps, Trajectories
from .config import ImpalaConfig


class Impala(Agent[ActorCritic, ImpalaConfig]):
    """This agent takes a policy gradient with V-trace's advantages A and value targets.

    w    = min(1, pi(a|s) / pi_behaviour(a|s))
    loss = -w * A * log pi(a|s) + value_weight * (V - target)^2 / 2 - entropy_weight * entropy
    """

    policy_type = ActorCritic
    config_type = ImpalaConfig

    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        config = self.config
        predictor = Predictor(self.policy, context)
        ended = batch.terminated | batch.truncated
        entropy_weight = context.value_of(config.entropy_weight)

        def loss(steps: Steps) -> Tensors:
            prediction = predictor.predict(batch, steps, bootstrap=True)
            log_ratios = prediction.log_probs.detach() - batch.log_probs[steps]
            weights = log_ratios.exp().clamp(max=1)
            advantages, targets = advantages_and_targets(
                rewards=batch.rewards[steps],
                values=prediction.values.detach(),
                bootstrap_values=prediction.next_values,
                ended=ended[steps],
                weights=weights,
                gamma=config.gamma,
                lam=config.gae_lambda,
            )
            is_own = ~batch.overridden[steps]  # an override trains the value, but not the policy
            policy = -weights * advantages * prediction.log_probs * is_own
            value = value_loss(prediction.values, targets)
            bonus = entropy_weight * prediction.entropies["entropy"] * is_own
            return {
                "loss": policy + config.value_weight * value - bonus,
                "policy_loss": policy,
                "value_loss": value,
                "kl": approximate_kl(log_ratios),
                **prediction.entropies,
            }

        fit(context, config, loss, config.max_kl)
