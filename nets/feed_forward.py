"""The networks that off-policy agents use as an actor or as critics."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .encoders import count_features, encode, make_encoder
from .fused import Mlp, run_mlps, run_with_kernel
from .inputs import Inputs
from .layers import ACTIVATIONS, OutputLayer
from .tensors import Tensors

_HIDDEN = 256


class FeedForward(nn.Module):
    """This network has an encoder, dense layers and a linear output.

    There are two ReLU layers, unless `network.hidden` or `network.activation` says otherwise.
    `network.type: mlp` has no encoder.

    A nonzero `action_size` makes the network a critic. It then takes actions too, and sees the
    observations in `network.critic_only`. `layer_norm` or `batch_norm` goes before each activation.
    With a nonzero `memory_size`, the dense layers also take that many outputs of a recurrent core.
    """

    def __init__(
        self,
        inputs: Inputs,
        outputs: int,
        action_size: int = 0,
        layer_norm: bool = False,
        batch_norm: bool = False,
        memory_size: int = 0,
    ) -> None:
        super().__init__()
        self._config = config = inputs.config
        example = inputs.example(for_critic=bool(action_size))
        if isinstance(config.hidden, tuple):  # a list is for the layers below, not for both
            config = config.model_copy(update={"hidden": None})
        self.encoder = _Flatten() if config.type == "mlp" else make_encoder(config, example)
        size = count_features(self.encoder, config, example) + action_size + memory_size
        layer_norm = layer_norm or config.layer_norm
        self.layers = nn.Sequential()
        for hidden in inputs.config.layer_sizes(_HIDDEN, 2):
            self.layers.append(nn.Linear(size, hidden, bias=not batch_norm))
            if batch_norm:
                self.layers.append(nn.BatchNorm1d(hidden))
            if layer_norm:
                self.layers.append(nn.LayerNorm(hidden))
            self.layers.append(ACTIVATIONS[config.activation or "relu"]())
            size = hidden
        self.layers.append(OutputLayer(size, outputs))

    def forward(
        self, inputs: Tensors, actions: Tensor | None = None, memory: Tensor | None = None
    ) -> Tensor:
        """Maps the result of `Inputs`, and a critic's (N, action_size), to (N, outputs)."""
        return run_mlps(Mlp(self.features(inputs, actions, memory), self.layers))[0]

    def features(
        self, inputs: Tensors, actions: Tensor | None = None, memory: Tensor | None = None
    ) -> Tensor:
        """Returns what goes into the dense layers, (N, features)."""
        features = encode(self.encoder, self._config, inputs)
        others = [part for part in (actions, memory) if part is not None]
        return torch.cat((features, *others), 1) if others else features


class Ensemble(nn.ModuleList):
    """An ensemble runs `FeedForward` networks of one shape together, as for twin critics.

    Each layer of all members is one batched product. That saves kernel launches on a GPU, and on a
    CPU it gives each thread a member of its own. The members keep their own parameters.
    """

    def forward(
        self, inputs: Tensors, actions: Tensor | None = None, memory: Tensor | None = None
    ) -> Tensor:
        """Takes the arguments of a member, and returns all outputs, (members, N, outputs)."""
        members: list[Any] = list(self)
        if any(isinstance(layer, nn.LayerNorm) for layer in members[0].layers):
            # Layer norm's fused kernel takes one set of gains, and saves more than batching does.
            return torch.stack([member(inputs, actions, memory) for member in members])
        is_shared = isinstance(members[0].encoder, _Flatten)
        features = [
            m.features(inputs, actions, memory) for m in members[: 1 if is_shared else None]
        ]
        mlps = map(Mlp, itertools.cycle(features), (member.layers for member in members))
        if by_member := run_with_kernel(*mlps):
            return torch.stack(list(by_member))
        # With (members, features, N), neither the weights nor their gradients are transposed.
        values = (
            features[0].T.expand(len(members), -1, -1) if is_shared else torch.stack(features).mT
        )
        for layers in zip(*(member.layers for member in members), strict=True):
            if isinstance(layers[0], nn.Linear):
                values = _batched_linear(layers, values)
            elif isinstance(layers[0], nn.BatchNorm1d):
                values = _batched_norm(layers, values)
            else:
                values = layers[0](values)
        outputs: Tensor = values.mT
        return outputs


def _batched_linear(layers: Sequence[nn.Linear], values: Tensor) -> Tensor:
    values = values.view(len(layers), -1, values.shape[2]) if len(values) == 1 else values
    products = torch.stack([layer.weight for layer in layers]).bmm(values)
    if layers[0].bias is None:
        return products
    return products.add_(torch.stack([layer.bias for layer in layers]).unsqueeze(2))


def _batched_norm(norms: Sequence[Any], values: Tensor) -> Tensor:
    """Applies each member's batch norm, and returns (1, members x features, N).

    Viewing the result by member would make the in-place activation that follows slow to
    differentiate, so the next layer does that.
    """
    running = [norm.running_mean for norm in norms] + [norm.running_var for norm in norms]
    joined = torch.cat(running)
    mean, variance = joined.chunk(2)
    is_training = norms[0].training and values.shape[2] > 1  # one sample has no variance
    normalized = nn.functional.batch_norm(
        values.view(1, -1, values.shape[2]),
        mean,
        variance,
        torch.cat([norm.weight for norm in norms]),
        torch.cat([norm.bias for norm in norms]),
        is_training,
        norms[0].momentum,
        norms[0].eps,
    )
    if is_training:
        torch._foreach_copy_(running, joined.chunk(len(running)))
    return normalized


class _Flatten(nn.Module):
    def forward(self, inputs: Tensors) -> Tensor:
        columns = [values.flatten(1) for values in inputs.values()]
        return torch.cat(columns, 1) if len(columns) > 1 else columns[0]
