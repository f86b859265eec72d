"""Builds the optimiser that `algorithm.optimizer` names."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..nets.config import NetworkConfig
from ..nets.devices import uses_bf16
from ..nets.layers import OutputLayer
from .adam import Adam
from .config import AgentConfig
from .muon import Muon

_ADAMW_DECAY = 0.01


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
