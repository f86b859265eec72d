"""The convolutional encoders, each for one image or grid."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.errors import ConfigError
from ..core.spaces import SMALLEST_PICTURE
from .config import NetworkConfig
from .layers import ContrastConv, glorot, orthogonal, unit_orthogonal
from .tensors import Tensors

_GRID_CHANNELS = 16
_MOST_GRID_CELLS = 256
_PATCH = 4
_MOST_PATCH_CELLS = 36

Shape = tuple[int, ...]
Initializer = Callable[[Any], nn.Module]


class Pool(nn.Module):
    """Max pooling that is faster where no gradient is needed.

    On a CPU, torch always finds each maximum's index too, which takes half of its time.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if maps.requires_grad or not maps.is_cpu or maps.shape[2] % 2 or maps.shape[3] % 2:
            return nn.functional.max_pool2d(maps, 3, 2, 1)
        rows = torch.maximum(maps[:, :, 0::2], maps[:, :, 1::2])
        rows[:, :, 1:].clamp_min_(maps[:, :, 1:-1:2])
        pooled = torch.maximum(rows[..., 0::2], rows[..., 1::2])
        pooled[..., 1:].clamp_min_(rows[..., 1:-1:2])
        return pooled


class Design(NamedTuple):
    layers: Callable[[Shape, int, Initializer], list[nn.Module]]
    initialize: Initializer
    hidden: int
    is_pooled: bool = False
    has_layer_norm: bool = False


class Cnn(nn.Module):
    def __init__(self, name: str, shape: Shape, config: NetworkConfig, kind: str) -> None:
        super().__init__()
        design = _DESIGNS[kind]
        self.name = name
        self.pooled = config.pooled or design.is_pooled
        self.convolutions = nn.Sequential(*design.layers(shape, config.width, design.initialize))
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        size = self._features(torch.zeros(1, *shape)).shape[1]
        self.norm = nn.LayerNorm(size) if design.has_layer_norm else nn.Identity()
        self.dense = design.initialize(nn.Linear(size, config.hidden or design.hidden))

    def _features(self, pixels: Tensor) -> Tensor:
        maps: Tensor = self.convolutions(pixels)
        return maps.mean((2, 3)) if self.pooled else maps.permute(0, 2, 3, 1).flatten(1)

    def forward(self, inputs: Tensors) -> Tensor:
        return torch.relu_(self.dense(self.norm(self._features(inputs[self.name]))))


def _nature(shape: Shape, width: int, initialize: Initializer) -> list[nn.Module]:
    """Mnih et al. (2015)."""
    if min(shape[1:]) < SMALLEST_PICTURE:
        raise ConfigError(
            f"Images of {shape[1]}x{shape[2]} are too small for the Nature CNN. "
            "Set network.type to grid or mlp."
        )
    channels = shape[0]
    layers = list[nn.Module]()
    for outputs, kernel, stride in ((32 * width, 8, 4), (64 * width, 4, 2), (64 * width, 3, 1)):
        layers += [initialize(nn.Conv2d(channels, outputs, kernel, stride)), nn.ReLU(inplace=True)]
        channels = outputs
    return layers


def visible_pixels(config: NetworkConfig, side: int) -> int:
    """How much of an image's side the Nature CNN reads.

    The Nature CNN's strides never reach the rest of a side: of 64 pixels, the last 4.
    """
    if config.type != "nature" or side < SMALLEST_PICTURE:
        return side
    return side - (side - SMALLEST_PICTURE) % 8


class _Residual(nn.Module):
    def __init__(self, channels: int, initialize: Initializer) -> None:
        super().__init__()
        self.first = initialize(nn.Conv2d(channels, channels, 3, padding=1))
        self.second = initialize(nn.Conv2d(channels, channels, 3, padding=1))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.second(self.first(inputs.relu()).relu_())
        return outputs.add_(inputs)


def _impala(shape: Shape, width: int, initialize: Initializer) -> list[nn.Module]:
    """Espeholt et al. (2018), as Cobbe et al. (2020) use it for Procgen."""
    channels = shape[0]
    layers = list[nn.Module]()
    for outputs in (16 * width, 32 * width, 32 * width):
        layers += [initialize(nn.Conv2d(channels, outputs, 3, padding=1)), Pool()]
        layers += [_Residual(outputs, initialize), _Residual(outputs, initialize)]
        channels = outputs
    return [*layers, nn.ReLU(inplace=True)]


def _patches(shape: Shape, width: int, initialize: Initializer) -> list[nn.Module]:
    """Patches that do not overlap, and strided convolutions until few cells are left."""
    channels, *sides = shape
    padding = (-sides[0] % _PATCH, -sides[1] % _PATCH)  # so that no edge goes unseen
    first = ContrastConv(channels, 16 * width, _PATCH, _PATCH, padding)
    layers = [initialize(first), nn.ReLU(inplace=True)]
    channels = first.out_channels
    sides = [(side + 2 * more) // _PATCH for side, more in zip(sides, padding, strict=True)]
    while math.prod(sides) > _MOST_PATCH_CELLS:
        layers += [initialize(nn.Conv2d(channels, 32 * width, 3, 2, 1)), nn.ReLU(inplace=True)]
        channels, sides = 32 * width, [math.ceil(side / 2) for side in sides]
    return layers


def _grid(shape: Shape, width: int, initialize: Initializer) -> list[nn.Module]:
    """One convolution, as in MinAtar (Young and Tian, 2019), and more to shrink a large grid."""
    channels, *sides = shape
    outputs = _GRID_CHANNELS * width
    layers = list[nn.Module]()
    if channels > outputs:  # on one-hot planes, this is an embedding of each cell
        layers.append(initialize(nn.Conv2d(channels, outputs, 1)))
        channels = outputs
    layers += [initialize(nn.Conv2d(channels, outputs, 3, padding=1)), nn.ReLU(inplace=True)]
    while math.prod(sides) > _MOST_GRID_CELLS:
        layers += [initialize(nn.Conv2d(outputs, outputs, 3, 2, 1)), nn.ReLU(inplace=True)]
        sides = [math.ceil(side / 2) for side in sides]
    return layers


_DESIGNS = {
    "nature": Design(_nature, orthogonal, 512),
    "impala": Design(_impala, glorot, 256),
    "impoola": Design(_impala, unit_orthogonal, 256, is_pooled=True, has_layer_norm=True),
    "patches": Design(_patches, unit_orthogonal, 128, has_layer_norm=True),
    "grid": Design(_grid, unit_orthogonal, 128, has_layer_norm=True),
}
