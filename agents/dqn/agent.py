"""DQN is double Q-learning on n-step returns, prioritized as in Ape-X (Horgan et al., 2018)."""

from torch.nn.functional import huber_loss

from ...nets.tensors import Tensors
from ..actor_critic import Predictor, TargetNetwork
from ..agent import Agent, UpdateContext, fit
from ..losses import value_loss
from ..trajectories import Steps, Trajectories
from .config import DqnConfig
from .policy import EpsilonGreedy, action_values, n_step_targets, td_priorities


class Dqn(Agent[EpsilonGreedy, DqnConfig]):
    """This agent learns duelling action values from a prioritized replay buffer.

        y    = r[t] + ... + gamma^(n-1) * r[t+n-1] + gamma^n * Q_target(s', argmax_a Q(s', a))
        loss = w * huber(Q(s[t], a[t]) - y)

    Here s' = s[t+n], and w is the importance weight of prioritized sampling. `td_loss: squared`
    replaces the Huber loss with half the squared error.
    """

    policy_type = EpsilonGreedy
    config_type = DqnConfig

    def __init__(self, policy: EpsilonGreedy, config: DqnConfig) -> None:
        super().__init__(policy, config)
        self.target = TargetNetwork(policy)

    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        config = self.config
        if context.updates % config.target_updates == 0:
            self.target.refresh()
        online = Predictor(self.policy, context)
        target = Predictor(self.target.network, context)
        weights = context.importance_weights(batch, context.value_of(config.importance_exponent))

        def loss(steps: Steps) -> Tensors:
            q, next_q = action_values(online, batch, steps)
            _, next_target_q = action_values(target, batch, steps)
            targets = n_step_targets(
                rewards=batch.rewards[steps],
                next_values=next_target_q.of(next_q.best()),
                terminated=batch.terminated[steps],
                truncated=batch.truncated[steps],
                gamma=config.gamma,
                n=config.n_step,
            )
            values = q.of({name: taken[steps] for name, taken in batch.actions.items()})
            batch.priorities[steps.rows[:, 0]] = td_priorities(targets - values)
            if config.td_loss == "huber":
                losses = huber_loss(values, targets, reduction="none")
            else:
                losses = value_loss(values, targets)
            return {"loss": weights[steps] * losses, "value_loss": losses, "action_value": values}

        fit(context, config, loss)
