"""Layers and their initial weights, evaluation mode, and target networks."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..core.seeding import seeded
from .tensors import Tensors

Layer = TypeVar("Layer", bound=nn.Linear | nn.Conv2d)

_PROBES = 16

Network = TypeVar("Network", bound=nn.Module)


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


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """No gradient, no dropout, and batch norm at its running moments.

    Each submodule gets its own mode back, since a target network is never in training mode.
    """
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, was_training in modes:
            part.training = was_training


@torch.no_grad()
def depends_on_mode(encoder: nn.Module, example: Tensors) -> bool:
    """Whether it gives other features in training than in evaluation, as dropout makes it."""
    before = copy.deepcopy(encoder.state_dict())  # training may move its buffers
    with seeded(0):
        inputs = {name: torch.rand(_PROBES, *values.shape[1:]) for name, values in example.items()}
        with evaluating(encoder):
            expected = encoder(inputs)
        found = encoder(inputs)
    encoder.load_state_dict(before)
    return not torch.allclose(found, expected, atol=1e-5, equal_nan=True)


def make_target(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False).eval()


@torch.no_grad()
def soft_update(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Polyak averaging: moves each weight `tau` of the way. Buffers are copied."""
    for ours, theirs in zip(target.parameters(), network.parameters(), strict=True):
        ours.lerp_(theirs, tau)
    for old, new in zip(target.buffers(), network.buffers(), strict=True):
        old.copy_(new)
