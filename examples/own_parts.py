"""This example has a network and a loss of your own. Run it from this folder:

headrace train cartpole --set network=own_parts:Residual --set algorithm=own_parts:CappedRatio
"""

import torch
from torch import nn

from headrace.api.agent import Ppo, PpoConfig


class Residual(nn.Module):
    """This network is only the encoder: Headrace adds the recurrent core, if any, and the heads."""

    def __init__(self, shapes, size=64):
        super().__init__()
        self.first = nn.Linear(shapes["observation"][0], size)
        self.block = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size), nn.Tanh())

    def forward(self, inputs):
        hidden = torch.tanh(self.first(inputs["observation"]))
        return hidden + self.block(hidden)


class CappedRatioConfig(PpoConfig):
    max_ratio: float = 1.2


class CappedRatio(Ppo):
    """This agent is PPO with a simpler loss, in which the probability ratio r has only a cap.

    loss = (V - target)^2 - min(r, max_ratio) * A - entropy_weight * entropy
    """

    config_type = CappedRatioConfig

    def loss(self, prediction, targets, context):
        ratios = (prediction.log_probs - targets.anchor_log_probs).exp()
        gain = ratios.clamp(max=self.config.max_ratio) * targets.advantages
        value_loss = (prediction.values - targets.values).square()
        bonus = context.value_of(self.config.entropy_weight) * prediction.entropies["entropy"]
        return {"loss": value_loss - gain - bonus, "value_loss": value_loss, **prediction.entropies}
