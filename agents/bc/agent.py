"""Behaviour cloning: makes the dataset's actions likely."""

from ...learner.algorithm import Algorithm
from ...nets.inputs import Tensors
from ..trajectories import Steps, Trajectories


class Cloning(Algorithm):
    def update(self, batch: Trajectories) -> None:
        def loss(steps: Steps) -> Tensors:
            now = self.trainer.predict(batch, steps)
            return {"loss": -now.log_probs, "policy_loss": -now.log_probs, **now.entropies}

        self.trainer.fit(loss)
