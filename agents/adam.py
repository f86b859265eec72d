"""torch's fused Adam kernel, without the class `torch.optim.Adam`.

That class imports torch's compiler, which docs/benchmarks.md shows to slow every start.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from ..nets.tensors import as_real


class Adam:
    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        """The decay is AdamW's (Loshchilov and Hutter, 2019). It spares biases and scales."""
        self._weight_decay = weight_decay
        self.defaults: dict[str, Any] = {"fused": True}
        self.param_groups: list[dict[str, Any]] = [{"params": list(parameters), "lr": lr}]
        self.found_inf: Tensor | None = None
        """As in torch's fused optimisers: a 1 here skips the step, on the device."""
        self.state = {
            weight: {
                "step": weight.new_zeros((), dtype=torch.float32),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
            for weight in self.param_groups[0]["params"]
        }

    @torch.no_grad()
    def step(self) -> None:
        weights = [weight for weight in self.state if weight.grad is not None]
        lr = self.param_groups[0]["lr"]
        decay([w for w in weights if w.ndim > 1], lr * self._weight_decay, self.found_inf)
        adam(
            params=[as_real(weight) for weight in weights],
            grads=[as_real(weight.grad) for weight in weights],
            exp_avgs=[as_real(self.state[weight]["exp_avg"]) for weight in weights],
            exp_avg_sqs=[as_real(self.state[weight]["exp_avg_sq"]) for weight in weights],
            max_exp_avg_sqs=[],
            state_steps=[self.state[weight]["step"] for weight in weights],
            fused=True,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=0,
            eps=1e-5,
            maximize=False,
        )


def decay(weights: Iterable[Tensor], share: float, found_inf: Tensor | None) -> None:
    if share:
        factor = 1 - share * (1 if found_inf is None else 1 - found_inf)
        for weight in weights:
            weight.mul_(factor)
