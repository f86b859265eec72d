"""This module has the actor-critic policy, and the code that runs it over stored steps."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core.imports import is_import_path
from ..core.spaces import mask_name
from ..nets.distributions import Bernoulli, Categorical, Distribution, Gaussian
from ..nets.encoders import MlpEncoder, count_features, encode, make_encoder
from ..nets.fused import run_mlps
from ..nets.layers import OutputLayer, depends_on_mode, evaluating, make_target, orthogonal
from ..nets.recurrent import RecurrentCore
from ..nets.tensors import Tensors, concatenate
from .agent import Decision, Policy, UpdateContext
from .losses import next_values
from .sequences import initial_state
from .spec import RunSpec
from .trajectories import Steps, Trajectories, flatten_steps


class Features(NamedTuple):
    """Features are the inputs of the policy head and the value head.

    They are the same tensor unless the value has its own encoder. They are kept apart so that a
    loss on the value alone gives the policy's encoder no gradient.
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
    """An actor-critic has an encoder, an optional recurrent core, action heads and a value head.

    The value has its own encoder if the critic sees more than the policy, or if the network is an
    MLP with no recurrent core.
    """

    def __init__(self, spec: RunSpec, may_split: bool = True, value_scale: float = 1.0) -> None:
        """Builds the network.

        Args:
            spec: the run spec.
            may_split: whether the value may have its own encoder. If not, and the agent has no
                critic of its own, nothing reads the observations in `network.critic_only`.
            value_scale: the factor by which the caller will multiply `values`. The value head's
                initial weights are divided by it.
        """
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
        if is_split or (self.inputs.critic_only and (may_split or self.config.has_own_critic)):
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
        self.fuses_heads = is_split and config.precision != "bf16" and type(self) is ActorCritic
        """This is true if `encode` can run the heads too. A subclass may have heads of its own."""

    def act(self, observations: Tensors, state: Tensor | None, greedy: bool) -> Decision:
        if self.fuses_heads:
            outputs = self.encode(observations, self._sends_values, with_heads=True)
            distribution = self.distribution_of_outputs(outputs.policy, observations)
            extras = {"value": outputs.value[:, 0]} if self._sends_values else {}
        else:
            features, state = self(observations, state, self._sends_values)
            distribution = self.distribution(features.policy, observations)
            extras = {"value": self.values(features.value)} if self._sends_values else {}
        actions = distribution.mode() if greedy else distribution.sample()
        return Decision(actions, distribution.log_prob(actions), state, extras)

    def forward(
        self, observations: Tensors, state: Tensor | None, for_values: bool = True
    ) -> tuple[Features, Tensor | None]:
        """Returns the heads' features and the next recurrent state, for one step."""
        features = self.encode(observations, for_values)
        if self.memory is None:
            return features, None
        next_state: Tensor = self.memory(features.policy, state)
        return self.after_core(features, self.memory.output(next_state)), next_state

    def after_core(self, features: Features, output: Tensor) -> Features:
        """Returns the heads' features, given the recurrent core's output.

        A critic with its own encoder is not recurrent.
        """
        return Features(output, output if self.value_encoder is None else features.value)

    def encode(
        self, observations: Tensors, for_values: bool = True, with_heads: bool = False
    ) -> Features:
        """Encodes (N, ...) observations, with frames stacked, as (N, features).

        Without `for_values`, the value's own encoder is not run. `with_heads`, which needs
        `fuses_heads`, gives the heads' outputs instead, so that the features stay in the cache.
        """
        for_critic = for_values and self.value_encoder is not None
        inputs = self.inputs(observations, for_critic)
        config = self.inputs.config
        if with_heads:
            assert isinstance(self.encoder, MlpEncoder)
            assert isinstance(self.value_encoder, MlpEncoder)
            mlps = [self.encoder.describe(self.inputs.of_policy(inputs), self.action_head)]
            if for_values:
                mlps.append(self.value_encoder.describe(inputs, self.value_head))
            outputs = run_mlps(*mlps)
            return Features(outputs[0], outputs[-1])
        features = encode(self.encoder, config, self.inputs.of_policy(inputs))
        if for_values and self.value_encoder is not None:
            return Features(features, encode(self.value_encoder, config, inputs))
        return Features.shared(features)

    def head_outputs(self, features: Tensor) -> Tensors:
        """Returns each action head's logits or means, as (..., head size)."""
        return self._by_head(self.action_head(features))

    def _by_head(self, outputs: Tensor) -> Tensors:
        sizes = self._head_sizes
        by_head = outputs.split_with_sizes(sizes, -1) if len(sizes) > 1 else [outputs]
        return dict(zip(self.spaces.actions, by_head, strict=True))

    def distribution(self, features: Tensor, masks: Tensors) -> Distribution:
        """Returns the action distribution for (..., features). `masks` may hold other tensors."""
        return self._distribution(self.head_outputs(features), masks)

    def distribution_of_outputs(self, outputs: Tensor, masks: Tensors) -> Distribution:
        """Returns the action distribution for what `encode` gives `with_heads`."""
        return self._distribution(self._by_head(outputs), masks)

    def _distribution(self, outputs: Tensors, masks: Tensors) -> Distribution:
        heads: dict[str, Categorical | Bernoulli | Gaussian] = {}
        for name, output in outputs.items():
            if (kind := self.spaces.actions[name].kind) == "continuous":
                # A copy, so that a distribution that is kept does not follow the weights.
                heads[name] = Gaussian(output, self._deviations[name].clone())
            else:
                discrete = Categorical if kind == "choice" else Bernoulli
                heads[name] = discrete(output, masks.get(mask_name(name)))
        return Distribution(heads)

    def values(self, features: Tensor) -> Tensor:
        """Returns the state values, (...), for (..., features)."""
        values: Tensor = self.value_head(features)
        return values.squeeze(-1)


class Prediction(NamedTuple):
    """A prediction holds the network's outputs for some steps. Each tensor is (n, length)."""

    log_probs: Tensor
    """These are the log-probabilities of the actions that were taken."""
    entropies: Tensors
    """The total is named `entropy`. If there are several heads, each also has `entropy/HEAD`."""
    values: Tensor
    next_values: Tensor
    """Each step bootstraps from this value, which has no gradient. It is empty unless asked for.

    It is 0 after a termination, and the value of the episode's last observation after a truncation.
    """


class Unrolled(NamedTuple):
    """This tuple holds the result of running the encoder and the recurrent core over some steps."""

    features: Features
    """The features are (n, length, features), or one step longer with `bootstrap`."""
    masks: Tensors
    finals: Features | None
    """Truncated steps bootstrap from these features of their episodes' last observations.

    They are None without `bootstrap`, or if the batch has no truncation.
    """


class Predictor:
    """A predictor runs an `ActorCritic` over stored steps. It keeps no state between batches."""

    def __init__(self, network: ActorCritic, context: UpdateContext) -> None:
        self.network = network
        self._context = context

    def predict(self, batch: Trajectories, steps: Steps, bootstrap: bool = False) -> Prediction:
        """Returns the network's outputs for some steps of a batch, with gradients.

        Actors run in eval mode: without dropout, and with batch norm's running statistics. A
        probability ratio must not mistake that difference for a change of policy. So with such
        layers, the log-probabilities have the values of eval mode and the gradient of training
        mode.

        Args:
            batch: the trajectories.
            steps: (n, length), which must be whole trajectories if the network is recurrent.
            bootstrap: whether to compute `next_values`, which also needs whole trajectories.
        """
        if not (self.network.depends_on_mode and self.network.training):
            return self._predict(batch, steps, bootstrap)
        with evaluating(self.network):
            in_eval = self._predict(batch, steps, bootstrap)
        in_training = self._predict(batch, steps, bootstrap=False)
        log_probs = in_eval.log_probs + (in_training.log_probs - in_training.log_probs.detach())
        return in_training._replace(log_probs=log_probs, next_values=in_eval.next_values)

    def _predict(self, batch: Trajectories, steps: Steps, bootstrap: bool) -> Prediction:
        network = self.network
        length = steps.times.shape[1]
        is_fused = network.fuses_heads
        features, masks, finals = self.unroll(batch, steps, bootstrap, with_heads=is_fused)
        distribution_of = network.distribution_of_outputs if is_fused else network.distribution
        values_of = functools.partial(torch.squeeze, dim=-1) if is_fused else network.values
        distribution = distribution_of(features.policy[:, :length], masks)
        values = values_of(features.value)
        bootstrap_values = values.new_empty(0)
        if bootstrap:
            final_values = values[:, 1:] if finals is None else values_of(finals.value)
            ends = (batch.terminated[steps], batch.truncated[steps])
            bootstrap_values = next_values(values.detach(), final_values.detach(), *ends)
        taken = zip(batch.actions, steps.select(*batch.actions.values()), strict=True)
        log_probs = distribution.log_prob(dict(taken))
        return Prediction(log_probs, distribution.entropies(), values[:, :length], bootstrap_values)

    def evaluate(self, batch: Trajectories) -> Prediction:
        """Returns the outputs for every step of the batch, (B, T), including `next_values`.

        It runs in eval mode, with no gradient.
        """
        length = batch.rewards.shape[1]  # a bootstrap encodes one more step of each trajectory
        chunks = batch.all_steps().chunks(self._context.chunk_steps * length // (length + 1))
        with evaluating(self.network):
            parts = [self.predict(batch, chunk, bootstrap=True) for chunk in chunks]
        names = parts[0].entropies
        return Prediction(
            log_probs=torch.cat([part.log_probs for part in parts]),
            entropies={name: torch.cat([part.entropies[name] for part in parts]) for name in names},
            values=torch.cat([part.values for part in parts]),
            next_values=torch.cat([part.next_values for part in parts]),
        )

    def unroll(
        self, batch: Trajectories, steps: Steps, bootstrap: bool, with_heads: bool = False
    ) -> Unrolled:
        """Returns the features and masks of some steps.

        The arguments are those of `predict`, and `with_heads` is that of `ActorCritic.encode`.
        """
        core = self.network.memory
        length = steps.times.shape[1]
        if (bootstrap or core) and length != batch.rewards.shape[1]:
            raise ValueError("A memory or a bootstrap needs whole trajectories, not single steps.")
        encoded_steps = steps.with_successor() if bootstrap else steps
        observations = batch.observations(encoded_steps)
        features = self._encode(observations, with_heads)
        states = None
        if core:
            with evaluating(self.network):
                state = initial_state(core, lambda seen: self._encode(seen).policy, batch, steps)
            core_inputs = (features.policy, state, batch.starts[encoded_steps])
            features = self.network.after_core(
                features, core.unroll(*core_inputs, batch.index.max_starts)
            )
            if bootstrap and len(batch.index.truncations.rows):
                with torch.no_grad():
                    states = core.states(*core_inputs, features.policy)
        masks = {k: v[:, :length] for k, v in observations.items() if batch.parts[k].kind == "mask"}
        finals = self._final_features(batch, steps, states, with_heads) if bootstrap else None
        return Unrolled(features, masks, finals)

    def _encode(self, observations: Tensors, with_heads: bool = False) -> Features:
        """Encodes in chunks of even size, since batch norm cannot train on a remainder of one."""
        shape = next(iter(observations.values())).shape[:2]
        count = math.ceil(shape.numel() / self._context.chunk_steps)
        flat = flatten_steps(observations)
        columns = (
            values.tensor_split(count) if count > 1 else [values] for values in flat.values()
        )
        options = {"with_heads": True} if with_heads else {}  # a subclass may not take it
        chunks = []
        for chunk in zip(*columns, strict=True):
            self._context.check_stop()
            own = dict(zip(observations, chunk, strict=True))
            chunks.append(self.network.encode(own, **options))
        policy = concatenate([chunk.policy for chunk in chunks]).view(*shape, -1)
        if self.network.value_encoder is None:
            return Features.shared(policy)
        return Features(policy, concatenate([chunk.value for chunk in chunks]).view(*shape, -1))

    def _final_features(
        self, batch: Trajectories, steps: Steps, states: Tensor | None, with_heads: bool
    ) -> Features | None:
        """Returns the last observation's features at each truncated step, and filler elsewhere."""
        network = self.network
        if not (truncations := batch.truncations_among(steps)):
            return None
        truncated, slots = truncations
        with evaluating(network):
            observations = batch.next_observations(truncated)
            finals = self._encode(observations, with_heads).map(lambda part: part[:, 0][slots])
            if network.memory is None or states is None:
                return finals
            next_states = network.memory(finals.policy.flatten(0, 1), states[:, :-1].flatten(0, 1))
            return network.after_core(
                finals, network.memory.output(next_states).view(*slots.shape, -1)
            )


class TargetNetwork(nn.Module):
    """A target network keeps a frozen copy of an `ActorCritic` in `self.network`."""

    def __init__(self, original: ActorCritic) -> None:
        super().__init__()
        self.network = make_target(original)
        self._current_weights = original.state_dict  # as a submodule it would be saved twice

    def refresh(self) -> None:
        """Copies the original network's current weights."""
        self.network.load_state_dict(self._current_weights())
