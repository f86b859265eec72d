"""The optimisers that `algorithm.optimizer` names: Adam, AdamW and Muon."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ..nets.config import NetworkConfig
from ..nets.devices import uses_bf16
from ..nets.layers import OutputLayer
from ..nets.tensors import as_real
from .config import AgentConfig

_MOMENTUM = 0.9
_ITERATIONS = 5
_QUINTIC = (3.4445, -4.775, 2.0315)
"""It takes singular values to about 0.7 to 1.2 quickly, which serves as well as 1."""

_ADAMW_DECAY = 0.01


class Adam:
    """Adam with torch's fused kernel, but without the class `torch.optim.Adam`.

    That class imports torch's compiler, which slows every start.
    """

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


class Muon:
    """Muon (Jordan et al., 2024) for a network's inner matrices, with Adam for all else.

    `torch.optim.Muon` takes no convolutions, and cannot skip a step without waiting for the
    device.
    """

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


def make_optimizer(
    config: AgentConfig,
    network: NetworkConfig,
    agent: nn.Module,
    parameters: Iterable[Tensor],
    learning_rate: float,
) -> Adam | Muon:
    weights = [weight for weight in parameters if weight.requires_grad]
    decay = config.weight_decay
    if decay is None:
        decay = _ADAMW_DECAY if config.optimizer == "adamw" else 0.0
    if config.optimizer != "muon":
        return Adam(weights, learning_rate, decay)
    # The rows of these mean one thing each, so they should not be made to move equally.
    tables = {m.weight for m in agent.modules() if isinstance(m, OutputLayer | nn.Embedding)}
    inner = dict.fromkeys(w for w in weights if _is_matrix(w) and w not in tables)
    rest = Adam((weight for weight in weights if weight not in inner), learning_rate, decay)
    bf16 = any(uses_bf16(network, weight.device) for weight in inner)
    return Muon(inner, learning_rate * config.muon_scale, rest, decay, bf16)


def _is_matrix(weight: Tensor) -> bool:
    is_plain = weight.dtype == torch.float32 and weight.ndim > 1
    return is_plain and 1 < len(weight) < weight.numel()
