"""Behaviour cloning: makes the dataset's actions likely."""

from ..policy.inputs import Tensors
from .algorithm import Algorithm, Steps, Trajectories


class Cloning(Algorithm):
    def update(self, batch: Trajectories) -> None:
        def loss(steps: Steps) -> Tensors:
            now = self.trainer.predict(batch, steps)
            return {"loss": -now.log_probs, "policy_loss": -now.log_probs, **now.entropies}

        self.trainer.fit(loss)
