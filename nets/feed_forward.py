"""The actor or critic of an off-policy agent: an encoder, if there is one, and two ReLU layers."""

import torch
from torch import Tensor, nn

from .encoders import count_features, encode, make_encoder
from .inputs import Inputs
from .layers import OutputLayer
from .tensors import Tensors

_HIDDEN = 256


class FeedForward(nn.Module):
    """Two ReLU layers after an encoder. With `network.type: mlp` there is no encoder."""

    def __init__(
        self, inputs: Inputs, outputs: int, action_size: int = 0, layer_norm: bool = False
    ) -> None:
        """A critic has an `action_size`, and takes actions beside the inputs for a critic."""
        super().__init__()
        self._config = config = inputs.config
        example = inputs.example(for_critic=bool(action_size))
        self.encoder = _Flatten() if config.type == "mlp" else make_encoder(config, example)
        size = count_features(self.encoder, config, example) + action_size
        hidden = config.hidden or _HIDDEN
        self.layers = nn.Sequential()
        for before in (size, hidden):
            self.layers.append(nn.Linear(before, hidden))
            if layer_norm:
                self.layers.append(nn.LayerNorm(hidden))
            self.layers.append(nn.ReLU(inplace=True))
        self.layers.append(OutputLayer(hidden, outputs))

    def forward(self, inputs: Tensors, actions: Tensor | None = None) -> Tensor:
        """What `Inputs` gave, and (N, action_size), to (N, outputs)."""
        features = encode(self.encoder, self._config, inputs)
        if actions is not None:
            features = torch.cat((features, actions), 1)
        outputs: Tensor = self.layers(features)
        return outputs


class _Flatten(nn.Module):
    def forward(self, inputs: Tensors) -> Tensor:
        return torch.cat([values.flatten(1) for values in inputs.values()], 1)
