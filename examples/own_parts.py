"""A network and an algorithm of your own. From this folder:

headrace train cartpole --set network=own_parts:Residual --set algorithm=own_parts:ActorCritic
"""

import torch
from torch import nn

from headrace.learner.algorithm import Algorithm


class Residual(nn.Module):
    """An encoder: Headrace adds the memory, if any, and the heads."""

    def __init__(self, shapes, size=64):
        super().__init__()
        self.first = nn.Linear(shapes["observation"][0], size)
        self.block = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size), nn.Tanh())

    def forward(self, inputs):
        hidden = torch.tanh(self.first(inputs["observation"]))
        return hidden + self.block(hidden)


class ActorCritic(Algorithm):
    """One-step advantages, with the importance ratio held below `max_ratio`."""

    def __init__(self, trainer, max_ratio=1.2):
        super().__init__(trainer)
        self.max_ratio = max_ratio

    def update(self, batch):
        trainer = self.trainer
        before = trainer.evaluate(batch)
        targets = batch.rewards + trainer.config.gamma * before.next_values
        advantages = trainer.standardize(targets - before.values)

        def loss(steps):
            now = trainer.predict(batch, steps)
            ratios = (now.log_probs - batch.log_probs[steps]).exp().clamp(max=self.max_ratio)
            value_loss = (now.values - targets[steps]).square()
            bonus = trainer.entropy_weight * now.entropies["entropy"]
            total = value_loss - ratios * advantages[steps] - bonus
            return {"loss": total, "value_loss": value_loss, **now.entropies}

        trainer.fit(loss)
