"""SAC's actor: a Gaussian whose samples tanh squashes into the bounds of the actions."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...nets.feed_forward import FeedForward
from ...nets.tensors import Tensors
from ..agent import Decision, Policy
from ..spec import RunSpec

_LOG_DEVIATIONS = (-10.0, 2.0)


def squashed_gaussian(mean: Tensor, log_deviation: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions (N, size) and their log-densities (N,): Haarnoja et al. (2018), appendix C."""
    raw = mean + noise * log_deviation.exp()
    log_densities = -0.5 * (noise.square() + math.log(math.tau)) - log_deviation
    # This is log(1 - tanh²), in a form that stays finite where tanh rounds to 1.
    log_slopes = 2 * (math.log(2) - raw - softplus(-2 * raw))
    return raw.tanh(), (log_densities - log_slopes).sum(-1)


class SquashedGaussian(Policy):
    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        self._sizes = [head.size for head in self.spaces.actions.values()]
        self.action_size = sum(self._sizes)
        self.actor = FeedForward(self.inputs, 2 * self.action_size)

    def forward(self, inputs: Tensors, greedy: bool = False) -> tuple[Tensor, Tensor]:
        """All heads' actions as one tensor, through which a gradient flows, and log-densities."""
        mean, log_deviation = self.actor(inputs).chunk(2, 1)
        noise = torch.zeros_like(mean) if greedy else torch.randn_like(mean)
        return squashed_gaussian(mean, log_deviation.clamp(*_LOG_DEVIATIONS), noise)

    def act(self, observations: Tensors, state: Tensor | None, greedy: bool) -> Decision:
        actions, log_probs = self(self.inputs(observations), greedy)
        # A NaN observation must not come back as an action.
        by_head = actions.nan_to_num().split(self._sizes, 1)
        return Decision(dict(zip(self.spaces.actions, by_head, strict=True)), log_probs)
