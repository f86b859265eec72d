"""IMPALA (Espeholt et al., 2018): an actor-critic with V-trace, on whole trajectories."""

from ...learner.algorithm import Algorithm
from ...nets.inputs import Tensors
from ..losses import approximate_kl
from ..returns import advantages_and_targets
from ..trajectories import Steps, Trajectories


class Impala(Algorithm):
    def update(self, batch: Trajectories) -> None:
        trainer, config = self.trainer, self.trainer.config
        ended = batch.terminated | batch.truncated

        def loss(steps: Steps) -> Tensors:
            now = trainer.predict(batch, steps, bootstrap=True)
            log_ratios = now.log_probs.detach() - batch.log_probs[steps]
            weights = log_ratios.exp().clamp(max=1)
            advantages, targets = advantages_and_targets(
                *(
                    batch.rewards[steps],
                    now.values.detach(),
                    now.next_values,
                    ended[steps],
                    weights,
                ),
                *(config.gamma, config.gae_lambda),
            )
            policy = -weights * advantages * now.log_probs
            value = 0.5 * (now.values - targets).square()
            bonus = trainer.entropy_weight * now.entropies["entropy"]
            return {
                "loss": policy + config.value_weight * value - bonus,
                "policy_loss": policy,
                "value_loss": value,
                "kl": approximate_kl(log_ratios),
                **now.entropies,
            }

        trainer.fit(loss, whole_trajectories=True)
