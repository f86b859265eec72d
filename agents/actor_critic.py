"""The actor-critic policy, and how a learner runs it over stored steps."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core.imports import is_import_path
from ..core.spaces import mask_name
from ..nets.distributions import Bernoulli, Categorical, Distribution, Gaussian
from ..nets.encoders import count_features, encode, make_encoder
from ..nets.layers import OutputLayer, depends_on_mode, evaluating, make_target, orthogonal
from ..nets.recurrent import RecurrentCore
from ..nets.tensors import Tensors
from .agent import Decision, Policy, UpdateContext
from .losses import next_values
from .spec import RunSpec
from .trajectories import Steps, Trajectories, flatten_steps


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
        return self.after_core(features, self.memory.output(following)), following

    def after_core(self, features: Features, output: Tensor) -> Features:
        """Returns what the heads take. A critic with an encoder of its own is not recurrent."""
        return Features(output, output if self.value_encoder is None else features.value)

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


class Prediction(NamedTuple):
    """Each tensor is (n, length), like the steps that it is for."""

    log_probs: Tensor
    """Of the actions that were taken."""
    entropies: Tensors
    """`entropy`, and where there are several heads, `entropy/HEAD` for each."""
    values: Tensor
    next_values: Tensor
    """What each step bootstraps from, with no gradient. Empty unless it was asked for."""


class Unrolled(NamedTuple):
    features: Features
    """(n, length, features), and one step longer for a bootstrap."""
    masks: Tensors
    finals: Features | None
    """Of what follows truncated steps, if a bootstrap has any."""


class Predictor:
    """Predicts for stored steps. It keeps nothing between calls, so batches may mix."""

    def __init__(self, network: ActorCritic, context: UpdateContext) -> None:
        self.network = network
        self._context = context

    def predict(self, batch: Trajectories, steps: Steps, bootstrap: bool = False) -> Prediction:
        """`bootstrap` asks for `next_values`, and needs whole trajectories.

        Actors have no dropout, and batch norm at its running moments. A ratio to their
        probabilities must not take that for a change of policy. So with such a network, the
        log-probabilities have the values of evaluation, and the gradient of training.
        """
        if not (self.network.depends_on_mode and self.network.training):
            return self._predict(batch, steps, bootstrap)
        with evaluating(self.network):
            as_acted = self._predict(batch, steps, bootstrap)
        trained = self._predict(batch, steps, bootstrap=False)
        log_probs = as_acted.log_probs + (trained.log_probs - trained.log_probs.detach())
        return trained._replace(log_probs=log_probs, next_values=as_acted.next_values)

    def _predict(self, batch: Trajectories, steps: Steps, bootstrap: bool) -> Prediction:
        network = self.network
        length = steps.times.shape[1]
        features, masks, finals = self.unroll(batch, steps, bootstrap)
        distribution = network.distribution(features.policy[:, :length], masks)
        values = network.values(features.value)
        following = values.new_empty(0)
        if bootstrap:
            last = values[:, 1:] if finals is None else network.values(finals.value)
            ends = (batch.terminated[steps], batch.truncated[steps])
            following = next_values(values.detach(), last.detach(), *ends)
        log_probs = distribution.log_prob({name: a[steps] for name, a in batch.actions.items()})
        return Prediction(log_probs, distribution.entropies(), values[:, :length], following)

    def evaluate(self, batch: Trajectories) -> Prediction:
        """The prediction for every step, as (B, T), with `next_values` and no gradient."""
        chunks = batch.all_steps().chunks(self._context.chunk_steps)
        with evaluating(self.network):
            parts = [self.predict(batch, chunk, bootstrap=True) for chunk in chunks]
        log_probs, entropies, values, following = zip(*parts, strict=True)
        joined = {name: torch.cat([part[name] for part in entropies]) for name in entropies[0]}
        return Prediction(torch.cat(log_probs), joined, torch.cat(values), torch.cat(following))

    def unroll(self, batch: Trajectories, steps: Steps, bootstrap: bool) -> Unrolled:
        core = self.network.memory
        length = steps.times.shape[1]
        if (bootstrap or core) and length != batch.rewards.shape[1]:
            raise ValueError("A memory or a bootstrap needs whole trajectories, not single steps.")
        seen = steps
        if bootstrap:
            seen = Steps(steps.rows, torch.cat((steps.times, steps.times[:, -1:] + 1), 1))
        observations = batch.observations(seen)
        features = self._encode(observations)
        states = None
        if core:
            first = batch.fields["memory"][steps.rows[:, 0], 0]
            given = (features.policy, first, batch.starts[seen])
            features = self.network.after_core(
                features, core.unroll(*given, batch.index.max_starts)
            )
            if bootstrap and len(batch.index.truncations.rows):
                with torch.no_grad():
                    states = core.states(*given, features.policy)
        masks = {k: v[:, :length] for k, v in observations.items() if batch.parts[k].kind == "mask"}
        return Unrolled(features, masks, self._finals(batch, steps, states) if bootstrap else None)

    def _encode(self, observations: Tensors) -> Features:
        """The chunks are even, since batch norm cannot train on a remainder of one."""
        shape = next(iter(observations.values())).shape[:2]
        count = math.ceil(shape.numel() / self._context.chunk_steps)
        columns = (values.tensor_split(count) for values in flatten_steps(observations).values())
        chunks = []
        for chunk in zip(*columns, strict=True):
            self._context.check_stop()
            chunks.append(self.network.encode(dict(zip(observations, chunk, strict=True))))
        policy = torch.cat([chunk.policy for chunk in chunks]).view(*shape, -1)
        if self.network.value_encoder is None:
            return Features.shared(policy)
        return Features(policy, torch.cat([chunk.value for chunk in chunks]).view(*shape, -1))

    def _finals(self, batch: Trajectories, steps: Steps, states: Tensor | None) -> Features | None:
        network = self.network
        rows, times = batch.index.truncations
        if not len(rows):
            return None
        slots = batch.index.truncation_slots[steps]
        if slots.is_cpu:
            wanted, slots = torch.unique(slots, return_inverse=True)
        else:  # choosing would wait for the GPU, and cuDNN tunes itself for each new size
            wanted = torch.arange(1 << (len(rows) - 1).bit_length(), device=rows.device) % len(rows)
        with evaluating(network):
            observations = batch.next_observations(Steps(rows[wanted], times[wanted]))
            finals = self._encode(observations).map(lambda part: part[:, 0][slots])
            if network.memory is None or states is None:
                return finals
            after = network.memory(finals.policy.flatten(0, 1), states[:, :-1].flatten(0, 1))
            return network.after_core(finals, network.memory.output(after).view(*slots.shape, -1))


class TargetNetwork(nn.Module):
    """A copy of the network that is not trained."""

    def __init__(self, original: ActorCritic) -> None:
        super().__init__()
        self.network = make_target(original)
        self._current_weights = original.state_dict  # as a submodule it would be saved twice

    def refresh(self) -> None:
        """Takes the network's current weights."""
        self.network.load_state_dict(self._current_weights())
