"""The network that off-policy agents use as an actor or as a critic."""

import torch
from torch import Tensor, nn

from .encoders import count_features, encode, make_encoder
from .inputs import Inputs
from .layers import ACTIVATIONS, OutputLayer
from .tensors import Tensors

_HIDDEN = 256


class FeedForward(nn.Module):
    """This network has an encoder, dense layers and a linear output.

    There are two ReLU layers, unless `network.hidden` or `network.activation` says otherwise.
    `network.type: mlp` has no encoder.

    A nonzero `action_size` makes the network a critic. It then takes actions too, and sees the
    observations in `network.critic_only`.
    """

    def __init__(
        self, inputs: Inputs, outputs: int, action_size: int = 0, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self._config = config = inputs.config
        example = inputs.example(for_critic=bool(action_size))
        if isinstance(config.hidden, tuple):  # a list is for the layers below, not for both
            config = config.model_copy(update={"hidden": None})
        self.encoder = _Flatten() if config.type == "mlp" else make_encoder(config, example)
        size = count_features(self.encoder, config, example) + action_size
        self.layers = nn.Sequential()
        for hidden in inputs.config.layer_sizes(_HIDDEN, 2):
            self.layers.append(nn.Linear(size, hidden))
            if layer_norm:
                self.layers.append(nn.LayerNorm(hidden))
            self.layers.append(ACTIVATIONS[config.activation or "relu"]())
            size = hidden
        self.layers.append(OutputLayer(size, outputs))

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
