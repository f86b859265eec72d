"""Layers and their first weights."""

import math
from typing import TypeVar

from torch import Tensor, nn

Layer = TypeVar("Layer", bound=nn.Linear | nn.Conv2d)


class OutputLayer(nn.Linear):
    """A network's last layer, which Muon leaves to Adam."""


class ContrastConv(nn.Conv2d):
    """A first convolution that answers more to edges and colour than to brightness.

    Pixels vary far more in brightness than in the rest, which so is slow to be learnt. A fixed map
    of the kernels evens that out, as whitening the images would, at almost no cost.
    """

    _EVEN_BRIGHTNESS, _EDGES, _COLOUR = 2.0, 4.0, 3.0

    def forward(self, pixels: Tensor) -> Tensor:
        even = self.weight.mean((2, 3), keepdim=True)
        kernels = self._EVEN_BRIGHTNESS * even + self._EDGES * (self.weight - even)
        kernels = kernels.mean(1, keepdim=True).lerp(kernels, self._COLOUR)
        return nn.functional.conv2d(pixels, kernels, self.bias, self.stride, self.padding)


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    nn.init.orthogonal_(layer.weight, gain)
    return _unbiased(layer)


def unit_orthogonal(layer: Layer) -> Layer:
    return orthogonal(layer, 1.0)


def glorot(layer: Layer) -> Layer:
    nn.init.xavier_uniform_(layer.weight)
    return _unbiased(layer)


def _unbiased(layer: Layer) -> Layer:
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer
