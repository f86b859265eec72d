"""Double Q-learning on n-step returns, with priorities, as in Ape-X (Horgan et al., 2018)."""

from torch.nn.functional import huber_loss

from ...learner.algorithm import Algorithm
from ...learner.trainer import Trainer
from ...nets.inputs import Tensors
from ..trajectories import Steps, Trajectories
from .targets import n_step_targets, priorities_of


class Dqn(Algorithm):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self.target = trainer.freeze()

    def update(self, batch: Trajectories) -> None:
        trainer, config = self.trainer, self.trainer.config
        if trainer.updates % config.target_updates == 0:
            self.target.refresh()
        weights = trainer.importance_weights(batch)

        def loss(steps: Steps) -> Tensors:
            now, following = trainer.action_values(batch, steps)
            _, judged = trainer.action_values(batch, steps, self.target)
            rewards, after = batch.rewards[steps], judged.of(following.best())
            ends = batch.terminated[steps], batch.truncated[steps]
            targets = n_step_targets(rewards, after, *ends, config.gamma, config.n_step)
            values = now.of({name: taken[steps] for name, taken in batch.actions.items()})
            batch.priorities[steps.rows[:, 0]] = priorities_of(targets - values)
            losses = huber_loss(values, targets, reduction="none")
            return {"loss": weights[steps] * losses, "value_loss": losses, "action_value": values}

        trainer.fit(loss, whole_trajectories=True)
