"""Layers and their first weights."""

import math
from typing import TypeVar

from torch import nn

Layer = TypeVar("Layer", bound=nn.Linear | nn.Conv2d)


class OutputLayer(nn.Linear):
    """A network's last layer, which Muon leaves to Adam."""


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
