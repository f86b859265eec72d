"""The convolutional encoders that `network.type` names. Each encodes one image or grid."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.errors import ConfigError
from ..core.spaces import MIN_IMAGE_SIZE
from .config import NetworkConfig
from .layers import ACTIVATIONS, ContrastConv, glorot, orthogonal, unit_orthogonal
from .objects import AttentionPool, ColourExtremes, ExtremesAndPatches, ResidualConv, StripPool
from .tensors import Tensors

_GRID_CHANNELS = 16
_MAX_GRID_CELLS = 256
_PATCH_SIZE = 4
_MAX_PATCH_CELLS = 36
_MIN_SQUARES_ON_A_SIDE = 16
_MAX_STRIP_CELLS = 144
_ATTENTION_HEADS = 4

_Shape = tuple[int, ...]
_Initializer = Callable[[Any], nn.Module]


class Cnn(nn.Module):
    """Encodes the input called `name`, of shape (N, *shape), with the architecture `kind`."""

    def __init__(self, name: str, shape: _Shape, config: NetworkConfig, kind: str) -> None:
        super().__init__()
        architecture = _ARCHITECTURES[kind]
        self.name = name
        self.pooled = config.pooled or architecture.is_pooled
        self.convolutions = nn.Sequential(
            *architecture.layers(shape, config.width, architecture.initialize)
        )
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        size = self._features(torch.zeros(1, *shape)).shape[1]
        self.norm = nn.LayerNorm(size) if architecture.has_layer_norm else nn.Identity()
        sizes = itertools.pairwise((size, *config.layer_sizes(architecture.hidden, 1)))
        self.dense, *later = (architecture.initialize(nn.Linear(*pair)) for pair in sizes)
        self.later_dense = nn.ModuleList(later)
        self.activation = ACTIVATIONS[config.activation or "relu"]()

    def _features(self, pixels: Tensor) -> Tensor:
        maps: Tensor = self.convolutions(pixels)
        return maps.mean((2, 3)) if self.pooled else maps.permute(0, 2, 3, 1).flatten(1)

    def forward(self, inputs: Tensors) -> Tensor:
        features: Tensor = self.norm(self._features(inputs[self.name]))
        for layer in (self.dense, *self.later_dense):
            features = self.activation(layer(features))
        return features


def _nature(shape: _Shape, width: int, initialize: _Initializer) -> list[nn.Module]:
    """Returns the convolutions of the Nature CNN (Mnih et al., 2015)."""
    if min(shape[1:]) < MIN_IMAGE_SIZE:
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
    """Returns how many pixels of an image's height or width the encoder reads.

    The Nature CNN's strides never reach the end of a side: of 64 pixels, it ignores the last 4.
    """
    if config.type != "nature" or side < MIN_IMAGE_SIZE:
        return side
    return side - (side - MIN_IMAGE_SIZE) % 8


def _impala(shape: _Shape, width: int, initialize: _Initializer) -> list[nn.Module]:
    """Returns the convolutions of the IMPALA CNN (Espeholt et al., 2018).

    The sizes are those that Cobbe et al. (2020) use for Procgen.
    """
    channels = shape[0]
    layers = list[nn.Module]()
    for outputs in (16 * width, 32 * width, 32 * width):
        layers += [initialize(nn.Conv2d(channels, outputs, 3, padding=1)), FastMaxPool()]
        layers += [_Residual(outputs, initialize), _Residual(outputs, initialize)]
        channels = outputs
    return [*layers, nn.ReLU(inplace=True)]


class _Residual(nn.Module):
    def __init__(self, channels: int, initialize: _Initializer) -> None:
        super().__init__()
        self.first = initialize(nn.Conv2d(channels, channels, 3, padding=1))
        self.second = initialize(nn.Conv2d(channels, channels, 3, padding=1))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.second(self.first(inputs.relu()).relu_())
        return outputs.add_(inputs)


class FastMaxPool(nn.Module):
    """3x3 max pooling with stride 2, which is faster on a CPU when no gradient is needed.

    Torch's CPU kernel always finds the index of each maximum too, which takes half of its time.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if maps.requires_grad or not maps.is_cpu or maps.shape[2] % 2 or maps.shape[3] % 2:
            return nn.functional.max_pool2d(maps, 3, 2, 1)
        rows = torch.maximum(maps[:, :, 0::2], maps[:, :, 1::2])
        rows[:, :, 1:].clamp_min_(maps[:, :, 1:-1:2])
        pooled = torch.maximum(rows[..., 0::2], rows[..., 1::2])
        pooled[..., 1:].clamp_min_(rows[..., 1:-1:2])
        return pooled


def _patches(shape: _Shape, width: int, initialize: _Initializer) -> list[nn.Module]:
    """Returns a patch embedding, then strided convolutions until the feature map is small."""
    channels, *sides = shape
    padding = (-sides[0] % _PATCH_SIZE, -sides[1] % _PATCH_SIZE)  # to cover the edges
    first = ContrastConv(channels, 16 * width, _PATCH_SIZE, _PATCH_SIZE, padding)
    layers = [initialize(first), nn.ReLU(inplace=True)]
    sides = [(side + 2 * more) // _PATCH_SIZE for side, more in zip(sides, padding, strict=True)]
    strided, _ = _shrink((first.out_channels, *sides), 32 * width, _MAX_PATCH_CELLS, initialize)
    return layers + strided


def _attention(shape: _Shape, width: int, initialize: _Initializer) -> list[nn.Module]:
    """Returns layers that see neither texture nor a layout, so they generalise to new scenes."""
    square, sides, layers = _cut_into_squares(shape)
    extremes = ColourExtremes(shape[0], square)
    layers += [extremes, initialize(nn.Conv2d(len(extremes.directions), 16 * width, 1))]
    maps = (16 * width, *sides)
    strided, (channels, *sides) = _shrink(maps, 32 * width, _MAX_STRIP_CELLS, initialize)
    layers += [nn.ReLU(inplace=True), *strided, StripPool(channels)]
    layers.append(initialize(ResidualConv(channels)))
    return [*layers, AttentionPool(channels, sides[0], sides[1], _ATTENTION_HEADS)]


def _strips(shape: _Shape, width: int, initialize: _Initializer) -> list[nn.Module]:
    """Returns layers like those of `attention`, which keep exact positions and the layout."""
    square, sides, layers = _cut_into_squares(shape)
    layers += [ExtremesAndPatches(shape[0], 16 * width, square), nn.ReLU(inplace=True)]
    strided, (channels, *_) = _shrink(
        (16 * width, *sides), 32 * width, _MAX_STRIP_CELLS, initialize
    )
    last = initialize(nn.Conv2d(channels, 32 * width, 3, 2, 1))
    return [*layers, *strided, StripPool(channels), last, nn.ReLU(inplace=True)]


def _cut_into_squares(shape: _Shape) -> tuple[int, list[int], list[nn.Module]]:
    """Returns a square's side, the squares on each axis, and any padding that completes them."""
    sides = shape[1:]
    square = max(1, min(_PATCH_SIZE, min(sides) // _MIN_SQUARES_ON_A_SIDE))
    below, beside = (-side % square for side in sides)
    padding = nn.ReplicationPad2d((0, beside, 0, below))
    return square, [math.ceil(s / square) for s in sides], [padding] if below or beside else []


def _shrink(
    shape: _Shape, outputs: int, max_cells: int, initialize: _Initializer
) -> tuple[list[nn.Module], _Shape]:
    """Returns strided convolutions that leave at most `max_cells`, and their output's shape."""
    channels, *sides = shape
    layers = list[nn.Module]()
    while math.prod(sides) > max_cells:
        layers += [initialize(nn.Conv2d(channels, outputs, 3, 2, 1)), nn.ReLU(inplace=True)]
        channels, sides = outputs, [math.ceil(side / 2) for side in sides]
    return layers, (channels, *sides)


def _grid(shape: _Shape, width: int, initialize: _Initializer) -> list[nn.Module]:
    """Returns one convolution, as in MinAtar (Young and Tian, 2019).

    A large grid also gets strided convolutions, which shrink it.
    """
    channels, *sides = shape
    outputs = _GRID_CHANNELS * width
    layers = list[nn.Module]()
    if channels > outputs:  # on one-hot planes, this is an embedding of each cell
        layers.append(initialize(nn.Conv2d(channels, outputs, 1)))
        channels = outputs
    layers += [initialize(nn.Conv2d(channels, outputs, 3, padding=1)), nn.ReLU(inplace=True)]
    return layers + _shrink((outputs, *sides), outputs, _MAX_GRID_CELLS, initialize)[0]


class _Architecture(NamedTuple):
    layers: Callable[[_Shape, int, _Initializer], list[nn.Module]]
    initialize: _Initializer
    hidden: int
    is_pooled: bool = False
    has_layer_norm: bool = False


_ARCHITECTURES = {
    "nature": _Architecture(_nature, orthogonal, 512),
    "impala": _Architecture(_impala, glorot, 256),
    "impoola": _Architecture(_impala, unit_orthogonal, 256, is_pooled=True, has_layer_norm=True),
    "patches": _Architecture(_patches, unit_orthogonal, 128, has_layer_norm=True),
    "attention": _Architecture(_attention, unit_orthogonal, 128, has_layer_norm=True),
    "strips": _Architecture(_strips, unit_orthogonal, 128, has_layer_norm=True),
    "grid": _Architecture(_grid, unit_orthogonal, 128, has_layer_norm=True),
}
