"""Builds and runs encoders, which map a dict of inputs to features of shape (N, features)."""

import contextlib
import itertools
import math

import torch
from torch import Tensor, nn

from ..core.errors import ConfigError
from ..core.imports import check_arguments, import_factory
from ..core.spaces import MIN_IMAGE_SIZE
from .config import CNNS, NetworkConfig
from .convolutions import Cnn
from .devices import uses_bf16
from .fused import Mlp, run_mlps
from .layers import ACTIVATIONS, evaluating, orthogonal
from .tensors import Tensors, concatenate


def make_encoder(config: NetworkConfig, example: Tensors) -> nn.Module:
    """Returns the encoder that `network.type` names, for inputs shaped like `example`.

    With a CNN type, each image gets a CNN of its own, and all other inputs share one MLP.
    """
    shapes = {name: tuple(values.shape[1:]) for name, values in example.items()}
    if config.type == "mlp":
        return MlpEncoder(shapes, config)
    if config.type not in CNNS:
        make = import_factory(config.type, nn.Module, "network.type")
        check_arguments(make, config.args, "network.args")
        if not isinstance(encoder := make(shapes, **config.args), nn.Module):
            raise ConfigError(
                f"network.type should return a torch.nn.Module, not {type(encoder).__name__}."
            )
        return encoder
    images = {name: shape for name, shape in shapes.items() if len(shape) == 3}
    small = {name for name, shape in images.items() if min(shape[1:]) < MIN_IMAGE_SIZE}
    # An image CNN would shrink a small board to nothing, so a board beside an image gets `grid`.
    # `impala` is exempt, because its stored checkpoints use the IMPALA CNN for both.
    boards = small if len(small) < len(images) and config.type != "impala" else set()
    encoders: list[nn.Module] = [
        Cnn(name, shape, config, "grid" if name in boards else config.type)
        for name, shape in images.items()
    ]
    if others := {name: shape for name, shape in shapes.items() if name not in images}:
        encoders.append(MlpEncoder(others, config))
    return _Concatenated(encoders)


def count_features(encoder: nn.Module, config: NetworkConfig, example: Tensors) -> int:
    """Returns the size of the encoder's output, and raises if that has the wrong shape."""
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
    """Runs an encoder in the configured precision, and returns fp32 features.

    Only encoders run in bf16, because probability ratios and recurrent states need fp32.
    """
    device = next(iter(inputs.values())).device
    autocast = torch.autocast(device.type, torch.bfloat16) if uses_bf16(config, device) else None
    with autocast or contextlib.nullcontext():
        features: Tensor = encoder(inputs)
    return features.float()


class MlpEncoder(nn.Module):
    def __init__(self, shapes: dict[str, tuple[int, ...]], config: NetworkConfig) -> None:
        super().__init__()
        self.names = list(shapes)
        sizes = (sum(map(math.prod, shapes.values())), *config.layer_sizes(64, 2))
        self.activation = ACTIVATIONS[config.activation or "tanh"]()
        self._layers = [orthogonal(nn.Linear(*pair)) for pair in itertools.pairwise(sizes)]
        for number, layer in enumerate(self._layers, start=1):  # checkpoints hold these names
            self.add_module({1: "first", 2: "second"}.get(number, f"layer_{number}"), layer)
        self.norms = nn.ModuleList(nn.LayerNorm(size) for size in sizes[1:] if config.layer_norm)
        self._in_order: list[nn.Module] = []
        for layer, norm in itertools.zip_longest(self._layers, self.norms):
            self._in_order += filter(None, (layer, norm, self.activation))

    def forward(self, inputs: Tensors) -> Tensor:
        return run_mlps(self.describe(inputs))[0]

    def describe(self, inputs: Tensors, *head: nn.Module) -> Mlp:
        """Returns this MLP, and a head after it if one is given, for `run_mlps`."""
        features = concatenate([inputs[name].flatten(1) for name in self.names], 1)
        return Mlp(features, (*self._in_order, *head))


class _Concatenated(nn.ModuleList):
    """Runs several encoders on the same inputs, and concatenates their features."""

    def forward(self, inputs: Tensors) -> Tensor:
        return concatenate([encoder(inputs) for encoder in self], 1)
