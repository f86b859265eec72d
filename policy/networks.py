"""Actor-critic networks. Images come in as uint8, channels last, and are scaled on the device."""

import math

import torch
from torch import Tensor, nn

from ..core.spaces import Spaces
from .spec import NetworkConfig


def _orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def _glorot(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    nn.init.xavier_uniform_(layer.weight)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class Policy(nn.Module):
    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """(N, ...) observations to (N, actions) logits and (N,) values, both float32."""
        raise NotImplementedError

    def logits(self, observations: Tensor) -> Tensor:
        return self.forward(observations)[0]


class Mlp(Policy):
    """Separate towers: with so few weights, a shared one lets the value loss swamp the policy."""

    def __init__(self, spaces: Spaces, width: int = 64) -> None:
        super().__init__()
        inputs = math.prod(spaces.observation_shape)
        self.policy, self.value = (
            nn.Sequential(
                *(_orthogonal(nn.Linear(inputs, width)), nn.Tanh()),
                *(_orthogonal(nn.Linear(width, width)), nn.Tanh()),
                _orthogonal(nn.Linear(width, outputs), gain),
            )
            for outputs, gain in ((spaces.action_count, 0.01), (1, 1.0))
        )

    @staticmethod
    def _flat(observations: Tensor) -> Tensor:
        flat = observations.flatten(1)
        return flat / 255 if flat.dtype == torch.uint8 else flat

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        return self.logits(observations), self.value(self._flat(observations)).float()[:, 0]

    def logits(self, observations: Tensor) -> Tensor:
        logits: Tensor = self.policy(self._flat(observations))
        return logits.float()


class Cnn(Policy):
    def __init__(self, convolutions: nn.Module, dense: nn.Module, width: int, actions: int) -> None:
        super().__init__()
        self.convolutions, self.dense = convolutions, dense
        self.policy = _orthogonal(nn.Linear(width, actions), 0.01)
        self.value = _orthogonal(nn.Linear(width, 1), 1.0)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        device = observations.device.type
        dtype = torch.bfloat16 if torch.is_autocast_enabled(device) else torch.float32
        # Both permutations only relabel axes: the memory is channels-last throughout.
        pixels = observations.permute(0, 3, 1, 2).to(dtype).mul_(1 / 255)
        features = self.convolutions(pixels).permute(0, 2, 3, 1).flatten(1)
        hidden = self.dense(features).relu_()
        with torch.autocast(device, enabled=False):  # probability ratios need the precision
            hidden = hidden.float()
            return self.policy(hidden), self.value(hidden)[:, 0]


def _nature(spaces: Spaces) -> Policy:
    """Mnih et al. (2015)."""
    height, width, channels = spaces.observation_shape
    layers: list[nn.Module] = []
    for outputs, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
        layers += [_orthogonal(nn.Conv2d(channels, outputs, kernel, stride)), nn.ReLU(inplace=True)]
        height, width = ((side - kernel) // stride + 1 for side in (height, width))
        channels = outputs
    dense = _orthogonal(nn.Linear(height * width * channels, 512))
    return Cnn(nn.Sequential(*layers), dense, 512, spaces.action_count)


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = _glorot(nn.Conv2d(channels, channels, 3, padding=1))
        self.second = _glorot(nn.Conv2d(channels, channels, 3, padding=1))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.second(self.first(inputs.relu()).relu_())
        return outputs.add_(inputs)


def _impala(spaces: Spaces) -> Policy:
    """Espeholt et al. (2018), as Cobbe et al. (2020) use it for Procgen."""
    height, width, channels = spaces.observation_shape
    layers: list[nn.Module] = []
    for outputs in (16, 32, 32):
        layers += [_glorot(nn.Conv2d(channels, outputs, 3, padding=1)), nn.MaxPool2d(3, 2, 1)]
        layers += [_Residual(outputs), _Residual(outputs)]
        height, width, channels = math.ceil(height / 2), math.ceil(width / 2), outputs
    dense = _glorot(nn.Linear(height * width * channels, 256))
    return Cnn(nn.Sequential(*layers, nn.ReLU(inplace=True)), dense, 256, spaces.action_count)


def make_policy(config: NetworkConfig, spaces: Spaces) -> Policy:
    match config.type:
        case "mlp":
            return Mlp(spaces)
        case "nature":
            return _nature(spaces)
        case "impala":
            return _impala(spaces)
