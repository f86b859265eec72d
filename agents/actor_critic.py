"""The actor-critic policy: inputs, an encoder, an optional recurrent core, and heads."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core.imports import is_import_path
from ..core.spaces import mask_name
from ..nets.distributions import Bernoulli, Categorical, Distribution, Gaussian
from ..nets.encoders import count_features, encode, make_encoder
from ..nets.layers import OutputLayer, orthogonal
from ..nets.modes import depends_on_mode
from ..nets.recurrent import RecurrentCore
from ..nets.tensors import Tensors
from .agent import Decision, Policy
from .spec import RunSpec


class Features(NamedTuple):
    """What each head takes: the same tensor, unless the value has an encoder of its own.

    They are kept apart so that a loss on the value alone gives the policy's encoder no gradient.
    """

    policy: Tensor
    value: Tensor

    @classmethod
    def shared(cls, features: Tensor) -> "Features":
        return cls(features, features)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Features":
        if self.policy is self.value:
            return self.shared(function(self.policy))
        return Features(function(self.policy), function(self.value))


class ActorCritic(Policy):
    def __init__(self, spec: RunSpec, may_split: bool = True, value_scale: float = 1.0) -> None:
        super().__init__(spec)
        config = spec.network
        example = self.inputs.example()
        self.encoder = make_encoder(config, example)
        size = count_features(self.encoder, config, example)
        self.depends_on_mode = is_import_path(config.type) and depends_on_mode(
            self.encoder, example
        )
        # With so few weights, a shared encoder lets the value loss swamp the policy.
        is_split = may_split and config.type == "mlp" and not config.state_size
        self.value_encoder = None
        value_size = None
        if is_split or self.inputs.critic_only:
            example = self.inputs.example(for_critic=True)
            self.value_encoder = make_encoder(config, example)
            value_size = count_features(self.value_encoder, config, example)
        self.memory = None
        if config.state_size:
            self.memory = RecurrentCore(config.memory, size, config.memory_size)
            size = config.memory_size
        self._head_sizes = [head.size for head in self.spaces.actions.values()]
        self.action_head = orthogonal(OutputLayer(size, sum(self._head_sizes)), 0.01)
        self.value_scale = value_scale
        self.value_head = orthogonal(OutputLayer(value_size or size, 1), 1 / value_scale)
        self._deviations = {
            name: nn.Parameter(torch.full((head.size,), math.log(config.initial_deviation or 1)))
            for name, head in self.spaces.actions.items()
            if head.kind == "continuous"
        }
        self.log_deviations = nn.ParameterList(self._deviations.values())
        self._sends_values = spec.sends_values

    def act(self, observations: Tensors, state: Tensor | None, greedy: bool) -> Decision:
        features, state = self(observations, state, self._sends_values)
        distribution = self.distribution(features.policy, observations)
        actions = distribution.mode() if greedy else distribution.sample()
        extras = {"value": self.values(features.value)} if self._sends_values else {}
        return Decision(actions, distribution.log_prob(actions), state, extras)

    def forward(
        self, observations: Tensors, state: Tensor | None, for_values: bool = True
    ) -> tuple[Features, Tensor | None]:
        """One step: what the heads take, and the next recurrent state."""
        features = self.encode(observations, for_values)
        if self.memory is None:
            return features, None
        following: Tensor = self.memory(features.policy, state)
        return Features.shared(self.memory.output(following)), following

    def encode(self, observations: Tensors, for_values: bool = True) -> Features:
        """(N, ...) observations, frames stacked, to (N, features)."""
        inputs = self.inputs(observations, for_critic=for_values)
        features = encode(self.encoder, self.inputs.config, self.inputs.of_policy(inputs))
        if for_values and self.value_encoder is not None:
            return Features(features, encode(self.value_encoder, self.inputs.config, inputs))
        return Features.shared(features)

    def head_outputs(self, features: Tensor) -> Tensors:
        outputs = self.action_head(features).split(self._head_sizes, -1)
        return dict(zip(self.spaces.actions, outputs, strict=True))

    def distribution(self, features: Tensor, masks: Tensors) -> Distribution:
        heads: dict[str, Categorical | Bernoulli | Gaussian] = {}
        for name, output in self.head_outputs(features).items():
            if (kind := self.spaces.actions[name].kind) == "continuous":
                # A copy, so that a distribution that is kept does not follow the weights.
                heads[name] = Gaussian(output, self._deviations[name].clone())
            else:
                discrete = Categorical if kind == "choice" else Bernoulli
                heads[name] = discrete(output, masks.get(mask_name(name)))
        return Distribution(heads)

    def values(self, features: Tensor) -> Tensor:
        values: Tensor = self.value_head(features)
        return values[..., 0]
