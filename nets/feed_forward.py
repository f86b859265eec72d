"""The network that off-policy agents use as an actor or as a critic."""

import torch
from torch import Tensor, nn

from .encoders import count_features, encode, make_encoder
from .inputs import Inputs
from .layers import OutputLayer
from .tensors import Tensors

_HIDDEN = 256


class FeedForward(nn.Module):
    """An encoder, two ReLU layers and a linear output. `network.type: mlp` has no encoder.

    A nonzero `action_size` makes the network a critic. It then takes actions too, and sees the
    observations in `network.critic_only`.
    """

    def __init__(
        self, inputs: Inputs, outputs: int, action_size: int = 0, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self._config = config = inputs.config
        example = inputs.example(for_critic=bool(action_size))
        self.encoder = _Flatten() if config.type == "mlp" else make_encoder(config, example)
        size = count_features(self.encoder, config, example) + action_size
        hidden = config.hidden or _HIDDEN
        self.layers = nn.Sequential()
        for in_features in (size, hidden):
            self.layers.append(nn.Linear(in_features, hidden))
            if layer_norm:
                self.layers.append(nn.LayerNorm(hidden))
            self.layers.append(nn.ReLU(inplace=True))
        self.layers.append(OutputLayer(hidden, outputs))

    def forward(self, inputs: Tensors, actions: Tensor | None = None) -> Tensor:
        """Maps the result of `Inputs`, and a critic's (N, action_size), to (N, outputs)."""
        features = encode(self.encoder, self._config, inputs)
        if actions is not None:
            features = torch.cat((features, actions), 1)
        outputs: Tensor = self.layers(features)
        return outputs


class _Flatten(nn.Module):
    def forward(self, inputs: Tensors) -> Tensor:
        return torch.cat([values.flatten(1) for values in inputs.values()], 1)
