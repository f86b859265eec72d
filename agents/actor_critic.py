"""The actor-critic network: inputs, an encoder, an optional memory, and heads."""

import functools

import torch
from torch import Tensor, nn

from ..core.errors import ConfigError
from ..core.spaces import mask_name
from ..nets.devices import uses_bf16
from ..nets.distributions import Bernoulli, Categorical, Distribution, Gaussian
from ..nets.encoders import make_encoder, orthogonal, visible_pixels
from ..nets.inputs import Inputs, Tensors
from ..nets.recurrent import RecurrentCore
from .dqn.action_values import ActionValues
from .spec import RunSpec

_TANH_VALUE_SCALE = 10.0
"""Action values are not normalised. To reach 100 from small weights, tanh units would saturate."""


class Network(nn.Module):
    """Only the encoder runs in bf16: probability ratios and memories need the precision."""

    def __init__(self, spec: RunSpec, device: torch.device) -> None:
        super().__init__()
        config, self.heads = spec.network, spec.spaces.actions
        self.device, self.bf16 = device, uses_bf16(config, device)
        frames, visible = spec.env.frame_stack, functools.partial(visible_pixels, config)
        self.inputs = Inputs(spec.spaces, frames, config.normalize_observations, visible)
        example = self.inputs(self.inputs.example())
        shapes = {name: tuple(values.shape[1:]) for name, values in example.items()}
        self.encoder = make_encoder(config, shapes)
        size = _count_features(self.encoder, example, config.type)
        # With so few weights, a shared encoder lets the value loss swamp the policy.
        is_split = config.type == "mlp" and config.memory == "none" and not spec.q
        self.value_encoder = make_encoder(config, shapes) if is_split else None
        self.memory = None
        if config.memory != "none":
            self.memory, size = (
                RecurrentCore(config.memory, size, config.memory_size),
                config.memory_size,
            )
        self._size, self._head_sizes = size, [head.size for head in self.heads.values()]
        self.action_head = orthogonal(nn.Linear(size, sum(self._head_sizes)), 0.01)
        self._value_scale = _TANH_VALUE_SCALE if spec.q and config.type == "mlp" else 1.0
        self.value_head = orthogonal(nn.Linear(size, 1), 1 / self._value_scale)
        self._deviations = {
            name: nn.Parameter(torch.zeros(head.size))
            for name, head in self.heads.items()
            if head.kind == "continuous"
        }
        self.log_deviations = nn.ParameterList(self._deviations.values())
        self.to(device)

    def encode(self, observations: Tensors, for_values: bool = True) -> Tensor:
        """(N, ...) observations, frames stacked, to (N, features)."""
        inputs = self.inputs(observations, torch.bfloat16 if self.bf16 else torch.float32)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            features: Tensor = self.encoder(inputs)
            if for_values and self.value_encoder is not None:
                features = torch.cat((features, self.value_encoder(inputs)), 1)
        return features.float()

    def distribution(self, features: Tensor, masks: Tensors) -> Distribution:
        """`features` come from the memory if there is one, and from `encode` otherwise."""
        heads: dict[str, Categorical | Bernoulli | Gaussian] = {}
        for name, output in self._head_outputs(features).items():
            if (kind := self.heads[name].kind) == "continuous":
                heads[name] = Gaussian(output, self._deviations[name])
            else:
                discrete = Categorical if kind == "choice" else Bernoulli
                heads[name] = discrete(output, masks.get(mask_name(name)))
        return Distribution(heads)

    def action_values(self, features: Tensor, masks: Tensors) -> ActionValues:
        """The same two heads, read as duelling ones."""
        values = self._value_scale * self.values(features)
        return ActionValues(values, self._head_outputs(features), masks)

    def _head_outputs(self, features: Tensor) -> Tensors:
        outputs = self.action_head(features[..., : self._size]).split(self._head_sizes, -1)
        return dict(zip(self.heads, outputs, strict=True))

    def values(self, features: Tensor) -> Tensor:
        values: Tensor = self.value_head(features[..., -self._size :])
        return values[..., 0]


def _count_features(encoder: nn.Module, example: Tensors, name: str) -> int:
    with torch.no_grad():
        features = encoder.eval()(example)
    encoder.train()
    if not isinstance(features, Tensor) or features.shape[:-1] != (2,):
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise ConfigError(
            f"network.type: for 2 observations, {name} should return a tensor of (2, features), "
            f"not {found}."
        )
    return features.shape[1]
