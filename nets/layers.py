"""Building blocks of networks: layers, initialisers, evaluation mode and target networks."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..core.seeding import seeded
from .config import Activation
from .tensors import Tensors

_LayerT = TypeVar("_LayerT", bound=nn.Linear | nn.Conv2d)
_ModuleT = TypeVar("_ModuleT", bound=nn.Module)
_PROBE_BATCH_SIZE = 16

ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": functools.partial(nn.ReLU, inplace=True),
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}
"""These functions build the layer that each value of `network.activation` names."""


class OutputLayer(nn.Linear):
    """Marks a network's last layer, which is trained with Adam even when the optimiser is Muon."""


class ContrastConv(nn.Conv2d):
    """A first convolution that responds more to edges and colour than to overall brightness.

    Image patches vary far more in brightness than in edges or colour, so those are learnt slowly.
    A fixed linear map of the kernels evens that out, as whitening the images would, at almost no
    cost.
    """

    _BRIGHTNESS_GAIN = 2.0
    _EDGE_GAIN = 4.0
    _COLOUR_GAIN = 3.0

    def forward(self, pixels: Tensor) -> Tensor:
        mean = self.weight.mean((2, 3), keepdim=True)
        kernels = self._BRIGHTNESS_GAIN * mean + self._EDGE_GAIN * (self.weight - mean)
        kernels = kernels.mean(1, keepdim=True).lerp(kernels, self._COLOUR_GAIN)
        return nn.functional.conv2d(pixels, kernels, self.bias, self.stride, self.padding)


def orthogonal(layer: _LayerT, gain: float = math.sqrt(2)) -> _LayerT:
    nn.init.orthogonal_(layer.weight, gain)
    return _zero_bias(layer)


def unit_orthogonal(layer: _LayerT) -> _LayerT:
    return orthogonal(layer, 1.0)


def glorot(layer: _LayerT) -> _LayerT:
    nn.init.xavier_uniform_(layer.weight)
    return _zero_bias(layer)


def _zero_bias(layer: _LayerT) -> _LayerT:
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Runs a block in evaluation mode and without gradients.

    Each submodule then gets its own mode back, because a target network must stay in evaluation
    mode while its parent trains.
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
    """Returns whether the encoder's output differs between training and evaluation mode.

    Dropout and batch norm have that effect. The encoder must be in training mode.
    """
    before = copy.deepcopy(encoder.state_dict())  # a pass in training mode may update buffers
    with seeded(0):
        inputs = {
            name: torch.rand(_PROBE_BATCH_SIZE, *values.shape[1:])
            for name, values in example.items()
        }
        with evaluating(encoder):
            expected = encoder(inputs)
        found = encoder(inputs)
    encoder.load_state_dict(before)
    return not torch.allclose(found, expected, atol=1e-5, equal_nan=True)


def make_target(network: _ModuleT) -> _ModuleT:
    """Returns a frozen copy of the network, in evaluation mode."""
    return copy.deepcopy(network).requires_grad_(False).eval()


@torch.no_grad()
def soft_update(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Applies Polyak averaging, target += tau * (network - target). Buffers are copied."""
    if weights := list[Tensor](target.parameters()):
        torch._foreach_lerp_(weights, list(network.parameters()), tau)
    for old, new in zip(target.buffers(), network.buffers(), strict=True):
        old.copy_(new)
