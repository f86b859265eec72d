"""Encoders: from a dict of inputs to (N, features)."""

import math

import torch
from torch import Tensor, nn

from ..core.arguments import check_arguments
from ..core.errors import ConfigError
from ..core.imports import import_class
from .config import NetworkConfig
from .devices import uses_bf16
from .modes import evaluating
from .pooling import Pool
from .tensors import Shapes, Tensors

_SMALLEST_NATURE_IMAGE = 36


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def _glorot(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    nn.init.xavier_uniform_(layer.weight)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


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


class Cnn(nn.Module):
    def __init__(self, name: str, shape: tuple[int, ...], config: NetworkConfig) -> None:
        super().__init__()
        self.name = name
        self.pooled = config.pooled
        if config.type == "nature":
            layers = _nature(shape, config.width)
            initialize = orthogonal
            hidden = 512
        else:
            layers = _impala(shape, config.width)
            initialize = _glorot  # type: ignore[assignment]
            hidden = 256
        self.convolutions = nn.Sequential(*layers)
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        size = self._features(torch.zeros(1, *shape)).shape[1]
        self.dense = initialize(nn.Linear(size, config.hidden or hidden))

    def _features(self, pixels: Tensor) -> Tensor:
        maps: Tensor = self.convolutions(pixels)
        return maps.mean((2, 3)) if self.pooled else maps.permute(0, 2, 3, 1).flatten(1)

    def forward(self, inputs: Tensors) -> Tensor:
        return torch.relu_(self.dense(self._features(inputs[self.name])))


def _nature(shape: tuple[int, ...], width: int) -> list[nn.Module]:
    """Mnih et al. (2015)."""
    if min(shape[1:]) < _SMALLEST_NATURE_IMAGE:
        raise ConfigError(
            f"Images of {shape[1]}x{shape[2]} are too small for the Nature CNN. "
            "Set network.type to impala or mlp."
        )
    channels = shape[0]
    layers = list[nn.Module]()
    for outputs, kernel, stride in ((32 * width, 8, 4), (64 * width, 4, 2), (64 * width, 3, 1)):
        layers += [orthogonal(nn.Conv2d(channels, outputs, kernel, stride)), nn.ReLU(inplace=True)]
        channels = outputs
    return layers


def visible_pixels(config: NetworkConfig, side: int) -> int:
    """How much of an image's side the Nature CNN reads.

    The Nature CNN's strides never reach the rest of a side: of 64 pixels, the last 4.
    """
    if config.type != "nature" or side < _SMALLEST_NATURE_IMAGE:
        return side
    return side - (side - _SMALLEST_NATURE_IMAGE) % 8


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = _glorot(nn.Conv2d(channels, channels, 3, padding=1))
        self.second = _glorot(nn.Conv2d(channels, channels, 3, padding=1))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.second(self.first(inputs.relu()).relu_())
        return outputs.add_(inputs)


def _impala(shape: tuple[int, ...], width: int) -> list[nn.Module]:
    """Espeholt et al. (2018), as Cobbe et al. (2020) use it for Procgen."""
    channels = shape[0]
    layers = list[nn.Module]()
    for outputs in (16 * width, 32 * width, 32 * width):
        layers += [_glorot(nn.Conv2d(channels, outputs, 3, padding=1)), Pool()]
        layers += [_Residual(outputs), _Residual(outputs)]
        channels = outputs
    return [*layers, nn.ReLU(inplace=True)]


class SideBySide(nn.ModuleList):
    def forward(self, inputs: Tensors) -> Tensor:
        return _join([encoder(inputs) for encoder in self])


def make_encoder(config: NetworkConfig, example: Tensors) -> nn.Module:
    """The encoder that `network.type` names, for inputs like `example`."""
    shapes = {name: tuple(values.shape[1:]) for name, values in example.items()}
    if config.type == "mlp":
        return Mlp(shapes, config.hidden or 64)
    if config.type not in ("nature", "impala"):
        own = import_class(config.type, nn.Module, "network.type")
        check_arguments(own, config.args, "network.args")
        return own(shapes, **config.args)
    images = {name: shape for name, shape in shapes.items() if len(shape) == 3}
    encoders: list[nn.Module] = [Cnn(name, shape, config) for name, shape in images.items()]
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
