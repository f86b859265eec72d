"""IMPALA (Espeholt et al., 2018): an actor-critic with V-trace, on whole trajectories."""

from ...nets.tensors import Tensors
from ..actor_critic import ActorCritic, Predictor
from ..agent import Agent, UpdateContext, fit
from ..losses import advantages_and_targets, approximate_kl, value_loss
from ..trajectories import Steps, Trajectories
from .config import ImpalaConfig


class Impala(Agent[ActorCritic, ImpalaConfig]):
    policy_type = ActorCritic
    config_type = ImpalaConfig

    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        config = self.config
        predictor = Predictor(self.policy, context)
        ended = batch.terminated | batch.truncated
        entropy_weight = context.value_of(config.entropy_weight)

        def loss(steps: Steps) -> Tensors:
            now = predictor.predict(batch, steps, bootstrap=True)
            log_ratios = now.log_probs.detach() - batch.log_probs[steps]
            weights = log_ratios.exp().clamp(max=1)
            advantages, targets = advantages_and_targets(
                rewards=batch.rewards[steps],
                values=now.values.detach(),
                bootstrap_values=now.next_values,
                ended=ended[steps],
                weights=weights,
                gamma=config.gamma,
                lam=config.gae_lambda,
            )
            policy = -weights * advantages * now.log_probs
            value = value_loss(now.values, targets)
            bonus = entropy_weight * now.entropies["entropy"]
            return {
                "loss": policy + config.value_weight * value - bonus,
                "policy_loss": policy,
                "value_loss": value,
                "kl": approximate_kl(log_ratios),
                **now.entropies,
            }

        fit(context, config, loss, config.max_kl)
