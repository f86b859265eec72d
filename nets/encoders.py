"""Encoders: from a dict of inputs to (N, features)."""

import math

import torch
from torch import Tensor, nn

from ..core.errors import ConfigError
from ..core.imports import check_arguments, import_class
from ..core.spaces import SMALLEST_PICTURE
from .config import CNNS, NetworkConfig
from .convolutions import Cnn
from .devices import uses_bf16
from .layers import evaluating, orthogonal
from .tensors import Shapes, Tensors


def _join(columns: list[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(columns, 1)


class Mlp(nn.Module):
    def __init__(self, shapes: Shapes, hidden: int) -> None:
        super().__init__()
        self.names = list(shapes)
        self.first = orthogonal(nn.Linear(sum(map(math.prod, shapes.values())), hidden))
        self.second = orthogonal(nn.Linear(hidden, hidden))

    def forward(self, inputs: Tensors) -> Tensor:
        flat = _join([inputs[name].flatten(1) for name in self.names])
        return torch.tanh(self.second(torch.tanh(self.first(flat))))


class SideBySide(nn.ModuleList):
    def forward(self, inputs: Tensors) -> Tensor:
        return _join([encoder(inputs) for encoder in self])


def make_encoder(config: NetworkConfig, example: Tensors) -> nn.Module:
    """The encoder that `network.type` names, for inputs like `example`."""
    shapes = {name: tuple(values.shape[1:]) for name, values in example.items()}
    if config.type == "mlp":
        return Mlp(shapes, config.hidden or 64)
    if config.type not in CNNS:
        own = import_class(config.type, nn.Module, "network.type")
        check_arguments(own, config.args, "network.args")
        return own(shapes, **config.args)
    images = {name: shape for name, shape in shapes.items() if len(shape) == 3}
    small = {name for name, shape in images.items() if min(shape[1:]) < SMALLEST_PICTURE}
    # A picture's network would crush a board beside it. Stored runs of `impala` have it so.
    boards = small if len(small) < len(images) and config.type != "impala" else set()
    encoders: list[nn.Module] = [
        Cnn(name, shape, config, "grid" if name in boards else config.type)
        for name, shape in images.items()
    ]
    if others := {name: shape for name, shape in shapes.items() if name not in images}:
        encoders.append(Mlp(others, config.hidden or 64))
    return SideBySide(encoders)


def count_features(encoder: nn.Module, config: NetworkConfig, example: Tensors) -> int:
    with evaluating(encoder):
        features = encoder(example)
    if not isinstance(features, Tensor) or features.shape[:-1] != (2,):
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise ConfigError(
            f"network.type: for 2 observations, {config.type} should return a tensor of "
            f"(2, features), not {found}."
        )
    return features.shape[1]


def encode(encoder: nn.Module, config: NetworkConfig, inputs: Tensors) -> Tensor:
    """Runs an encoder in the configured precision.

    Only encoders run in bf16: probability ratios and recurrent state need the precision.
    """
    device = next(iter(inputs.values())).device
    with torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16(config, device)):
        features: Tensor = encoder(inputs)
    return features.float()
