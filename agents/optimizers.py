"""The optimisers that `algorithm.optimizer` names: Adam, AdamW and Muon."""

from collections import defaultdict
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

_ADAMW_DECAY = 0.01
_MUON_MOMENTUM = 0.9
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
"""These bring singular values quickly into about [0.7, 1.2], which trains as well as exactly 1."""


class Adam:
    """Adam on torch's fused kernel, with optional decoupled weight decay.

    The decay is AdamW's (Loshchilov and Hutter, 2019), and skips biases and norm scales. This class
    replaces `torch.optim.Adam`, which imports torch's compiler and so slows every start.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        self._weight_decay = weight_decay
        self.defaults: dict[str, Any] = {"fused": True}
        self.param_groups: list[dict[str, Any]] = [{"params": list(parameters), "lr": lr}]
        self.found_inf: Tensor | None = None
        """A 1 here skips the step without a wait for the device, as in torch's fused kernels."""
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
        _decay_weights((w for w in weights if w.ndim > 1), lr * self._weight_decay, self.found_inf)
        states = [self.state[weight] for weight in weights]
        adam(
            params=[as_real(weight) for weight in weights],
            grads=[as_real(weight.grad) for weight in weights],
            exp_avgs=[as_real(state["exp_avg"]) for state in states],
            exp_avg_sqs=[as_real(state["exp_avg_sq"]) for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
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


class Muon:
    """Muon (Jordan et al., 2024) for the hidden layers' matrices, and Adam for the `rest`.

    This class replaces `torch.optim.Muon`, which takes no convolutions and cannot skip a step
    without waiting for the device.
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
        """A 1 here skips the step without a wait for the device, as in torch's fused kernels."""
        momenta = {w: {"momentum_buffer": torch.zeros_like(w)} for w in self._matrices}
        self.state = momenta | rest.state

    @torch.no_grad()
    def step(self) -> None:
        self._rest.found_inf = self.found_inf
        self._rest.step()
        lr = self.param_groups[0]["lr"]
        by_shape = defaultdict(list)
        for weight in self._matrices:
            if weight.grad is not None:
                by_shape[weight.flatten(1).shape].append(weight)
        for weights in by_shape.values():  # such as the actor's and the critic's, in one product
            is_taken = weights[0].new_ones(()) if self.found_inf is None else 1 - self.found_inf
            updates = torch.stack([self._nesterov(weight, is_taken) for weight in weights])
            _decay_weights(weights, lr * self._weight_decay, self.found_inf)
            for weight, direction in zip(weights, orthogonalize(updates, self._dtype), strict=True):
                weight.addcmul_(direction.view_as(weight), is_taken, value=-lr)

    def _nesterov(self, weight: Tensor, is_taken: Tensor) -> Tensor:
        """Updates a weight's momentum, and returns its gradient with Nesterov's look-ahead."""
        assert weight.grad is not None
        gradient = weight.grad.where(is_taken > 0, 0)
        momentum = self.state[weight]["momentum_buffer"]
        momentum.lerp_(gradient, is_taken * (1 - _MUON_MOMENTUM))
        return gradient.lerp_(momentum, _MUON_MOMENTUM).flatten(1)


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns about U V^T for each U S V^T in (n, rows, columns), by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:  # the Gram matrix should be the smaller one
        return orthogonalize(matrices.mT, dtype).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    result: Tensor = (matrices / (norms + 1e-12)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = result.bmm(result.mT)
        polynomial = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        result = result.baddbmm(polynomial, result, beta=linear)
    return result.to(matrices.dtype)


def _decay_weights(weights: Iterable[Tensor], fraction: float, found_inf: Tensor | None) -> None:
    if fraction:
        factor = 1 - fraction * (1 if found_inf is None else 1 - found_inf)
        for weight in weights:
            weight.mul_(factor)


def make_optimizer(
    config: AgentConfig,
    network: NetworkConfig,
    agent: nn.Module,
    parameters: Iterable[Tensor],
    learning_rate: float,
) -> Adam | Muon:
    """Returns the configured optimiser for those of `parameters` that require a gradient."""
    weights = [weight for weight in parameters if weight.requires_grad]
    decay = config.weight_decay
    if decay is None:
        decay = _ADAMW_DECAY if config.optimizer == "adamw" else 0.0
    if config.optimizer != "muon":
        return Adam(weights, learning_rate, decay)
    # Each row of these stands for one output or token, and Muon would move all rows equally.
    excluded = {m.weight for m in agent.modules() if isinstance(m, OutputLayer | nn.Embedding)}
    matrices = dict.fromkeys(w for w in weights if _is_matrix(w) and w not in excluded)
    rest = Adam((weight for weight in weights if weight not in matrices), learning_rate, decay)
    bf16 = any(uses_bf16(network, weight.device) for weight in matrices)
    return Muon(matrices, learning_rate * config.muon_scale, rest, decay, bf16)


def _is_matrix(weight: Tensor) -> bool:
    is_plain = weight.dtype == torch.float32 and weight.ndim > 1
    return is_plain and 1 < len(weight) < weight.numel()
