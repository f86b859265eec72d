"""Adam on gradients that are summed over ranks. Nothing here waits for a GPU."""

import torch
from torch import Tensor, nn

from ..policy.inputs import Tensors
from .ranks import Ranks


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
        self._adam = torch.optim.Adam(weights, eps=1e-5, fused=True)

    def combine(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Turns gradients of sums into the clipped gradient of the mean over all ranks' steps.

        `sums` starts with how many steps this rank had. Returns their means, and the norm.
        """
        self._ranks.add_up(self.gradient, sums)
        count = sums[0].clamp(min=1)
        norm = self.gradient.square().sum().sqrt() / count
        self.gradient *= (self._max_norm / (norm + 1e-6)).clamp(max=1) / count
        return sums / count, norm

    def step(self, learning_rate: float, skip: Tensor) -> None:
        self._adam.param_groups[0]["lr"] = learning_rate
        # As GradScaler does it: the fused step is skipped on the device.
        self._adam.found_inf = skip.float()  # type: ignore[attr-defined]
        self._adam.step()

    def state(self) -> Tensors:
        return {
            f"{name}/{key}": value
            for name, weight in self._parameters.items()
            for key, value in self._adam.state.get(weight, {}).items()
        }

    def load(self, state: Tensors) -> None:
        for full_name, value in state.items():
            name, _, key = full_name.rpartition("/")
            weight = self._parameters[name]
            # The fused step needs each moment to be laid out in memory as its weight is.
            like = weight.new_empty(()) if key == "step" else torch.empty_like(weight)
            self._adam.state[weight][key] = like.copy_(value)
