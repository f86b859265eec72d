"""Adam on gradients that are summed over ranks. Nothing here waits for a GPU."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ..nets.inputs import Tensors
from .distributed.ranks import Ranks


class Optimizer:
    def __init__(self, parameters: dict[str, nn.Parameter], max_norm: float, ranks: Ranks) -> None:
        self._parameters, self._max_norm, self._ranks = parameters, max_norm, ranks
        weights = list(parameters.values())
        # All gradients are views of one buffer: one all-reduce, one norm and one clip serve all.
        self.gradient = weights[0].new_zeros(sum(weight.numel() for weight in weights))
        offset = 0
        for weight in weights:
            weight.grad = self.gradient.as_strided(weight.shape, weight.stride(), offset)
            offset += weight.numel()
        self._state = {
            "step": [weight.new_zeros(()) for weight in weights],
            # The fused step needs each moment to be laid out in memory as its weight is.
            **{key: list(map(torch.zeros_like, weights)) for key in ("exp_avg", "exp_avg_sq")},
        }

    def combine(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Turns gradients of sums into the clipped gradient of the mean over all ranks' steps.

        `sums` starts with how many steps this rank had. Returns their means, and the norm.
        """
        self._ranks.all_reduce(self.gradient, sums)
        count = sums[0].clamp(min=1)
        norm = self.gradient.square().sum().sqrt() / count
        self.gradient *= (self._max_norm / (norm + 1e-6)).clamp(max=1) / count
        return sums / count, norm

    @torch.no_grad()
    def step(self, learning_rate: float, skip: Tensor) -> None:
        """The class `Adam` would import the compiler, which takes a second and 90 MB."""
        weights, state = list[Tensor](self._parameters.values()), self._state
        adam(
            params=weights,
            grads=[cast(Tensor, weight.grad) for weight in weights],
            exp_avgs=state["exp_avg"],
            exp_avg_sqs=state["exp_avg_sq"],
            max_exp_avg_sqs=[],
            state_steps=state["step"],
            fused=True,
            found_inf=skip.float(),  # as GradScaler does it: the step is skipped on the device
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=0,
            eps=1e-5,
            maximize=False,
        )

    def state(self) -> Tensors:
        return {
            f"{name}/{key}": value
            for key, values in self._state.items()
            for name, value in zip(self._parameters, values, strict=True)
        }

    def load(self, state: Tensors) -> None:
        ours = self.state()
        for name, value in state.items():
            ours[name].copy_(value)
