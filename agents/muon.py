"""Muon (Jordan et al., 2024) for a network's inner matrices, with Adam for all else.

`torch.optim.Muon` takes no convolutions, and cannot skip a step without waiting for the device.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .adam import Adam, decay

_MOMENTUM = 0.9
_ITERATIONS = 5
_QUINTIC = (3.4445, -4.775, 2.0315)
"""It takes singular values to about 0.7 to 1.2 quickly, which serves as well as 1."""


class Muon:
    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        rest: Adam,
        weight_decay: float = 0.0,
        bf16: bool = False,
    ) -> None:
        self._matrices = list(matrices)
        self._rest = rest
        self._weight_decay = weight_decay
        self._dtype = torch.bfloat16 if bf16 else torch.float32
        self.defaults: dict[str, Any] = {"fused": True}
        self.param_groups: list[dict[str, Any]] = [{"params": self._matrices, "lr": lr}]
        self.param_groups += rest.param_groups
        self.found_inf: Tensor | None = None
        """As in torch's fused optimisers: a 1 here skips the step, on the device."""
        own = {weight: {"momentum_buffer": torch.zeros_like(weight)} for weight in self._matrices}
        self.state = own | rest.state

    @torch.no_grad()
    def step(self) -> None:
        self._rest.found_inf = self.found_inf
        self._rest.step()
        lr = self.param_groups[0]["lr"]
        for weight in self._matrices:
            if weight.grad is None:
                continue
            taken = weight.new_ones(()) if self.found_inf is None else 1 - self.found_inf
            gradient = weight.grad.where(taken > 0, 0)
            momentum = self.state[weight]["momentum_buffer"]
            momentum.lerp_(gradient, taken * (1 - _MOMENTUM))
            nesterov = gradient.lerp_(momentum, _MOMENTUM)
            decay([weight], lr * self._weight_decay, self.found_inf)
            direction = orthogonalize(nesterov.flatten(1), self._dtype)
            weight.addcmul_(direction.view_as(weight), taken, value=-lr)


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """About U V^T of the matrix's singular value decomposition, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:  # the Gram matrix should be the smaller one
        return orthogonalize(matrix.T, dtype).T
    linear, cubic, quintic = _QUINTIC
    result: Tensor = (matrix / (matrix.norm() + 1e-12)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = result @ result.T
        polynomial = gram.addmm(gram, gram, beta=cubic, alpha=quintic)
        result = result.addmm(polynomial, result, beta=linear)
    return result.to(matrix.dtype)
