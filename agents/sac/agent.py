"""Soft actor-critic (Haarnoja et al., 2018) here has twin critics and a learned temperature.

By default the critics follow XQC (Palenicek et al., 2025): they are categorical, with batch norm,
weights of unit norm and scaled rewards. They step more often than the actor.
"""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ...nets.feed_forward import Ensemble, FeedForward
from ...nets.layers import OutputLayer, make_target, soft_update
from ...nets.normalization import measuring_statistics, normalize_weights, using_running_statistics
from ...nets.tensors import Tensors
from ...nets.values import CategoricalValues, ScalarValues
from ..agent import Agent, Decision, Optimizer, Policy, UpdateContext
from ..config import Schedule
from ..sequences import RecurrentEncoder
from ..spec import RunSpec
from ..starting import MIN_CLONE_STD, Base
from ..targets import compute_targets, look_ahead
from ..trajectories import Steps, Trajectories, flatten_steps
from .config import SacConfig

_LOG_STD_BOUNDS = (-10.0, 2.0)
_MAX_BASE_ACTION = 0.99
"""Nearer to a bound, the tanh is so flat that no correction could bring an action back."""
_STEPS_WITH_TERMINATIONS = 3
_UNIT_NORM_RATE = 3
"""Critics whose weights have unit norm learn at this multiple of the actor's rate."""


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns actions, (N, size), and their log-densities, (N,), as in the paper's appendix C.

    a           = tanh(u),  with u = mean + noise * std
    log pi(a|s) = sum(log N(u; mean, std) - log(1 - tanh(u)^2))
    """
    raw = torch.addcmul(mean, noise, log_std.exp())
    # log(1 - tanh(u)²) = 2 * (log 2 + u - softplus(2u)), which stays finite where tanh rounds to 1.
    constants = noise.square().mul_(-0.5).sub_(math.log(4 * math.sqrt(math.tau)))
    log_densities = (constants - log_std).sub(raw, alpha=2).add(softplus(raw, beta=2), alpha=4)
    return raw.tanh(), log_densities.sum(-1)


class SquashedGaussian(Policy):
    """With `network.memory`, the actor sees a recurrent core's output beside the observation."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        self._sizes = [head.size for head in self.spaces.actions.values()]
        self.action_size = sum(self._sizes)
        self.memory = RecurrentEncoder(self.inputs) if spec.network.state_size else None
        self.memory_size = self.memory.size if self.memory else 0
        self.actor = FeedForward(self.inputs, 2 * self.action_size, memory_size=self.memory_size)
        self.base = Base(spec, self.config.base) if self.config.base else None
        """The actor's mean is added to this earlier policy's action, before the tanh."""
        if self.base:
            weight, bias = (each.detach() for each in self.actor.layers[-1].parameters())
            weight.zero_()
            bias[: self.action_size] = 0
            bias[self.action_size :] = math.log(MIN_CLONE_STD)

    def forward(
        self,
        inputs: Tensors,
        memory: Tensor | None = None,
        greedy: bool = False,
        observations: Tensors | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns all heads' reparameterised actions, (N, size), and their log-densities, (N,).

        With a `base`, it also needs the (N, ...) `observations` that the inputs were made from.
        """
        mean, log_std = self.actor(self.inputs.of_policy(inputs), memory=memory).chunk(2, 1)
        if self.base:
            mean = mean + self.base(observations).clamp(-_MAX_BASE_ACTION, _MAX_BASE_ACTION).atanh()
        noise = torch.zeros_like(mean) if greedy else torch.randn_like(mean)
        return squashed_gaussian(mean, log_std.clamp(*_LOG_STD_BOUNDS), noise)

    def act(self, observations: Tensors, state: Tensor | None, greedy: bool) -> Decision:
        inputs = self.inputs(observations)
        memory, state = self.memory(inputs, state) if self.memory else (None, None)
        actions, log_probs = self(inputs, memory, greedy, observations)
        # A NaN observation must not come back as an action.
        by_head = actions.nan_to_num().split(self._sizes, 1)
        return Decision(dict(zip(self.spaces.actions, by_head, strict=True)), log_probs, state)


class Sac(Agent[SquashedGaussian, SacConfig]):
    policy_type = SquashedGaussian
    config_type = SacConfig

    def __init__(self, policy: SquashedGaussian, config: SacConfig) -> None:
        super().__init__(policy, config)
        size = policy.action_size
        self._is_categorical = config.critic == "categorical"
        self.values = CategoricalValues(config.gamma) if self._is_categorical else ScalarValues()
        # A recurrent minibatch has too few trajectories for batch statistics.
        self._has_batch_norm = self._is_categorical and not policy.memory
        layer_norm = config.critic != "plain" and not self._has_batch_norm
        self.critics = Ensemble(
            FeedForward(
                policy.inputs,
                self.values.size,
                size,
                layer_norm,
                self._has_batch_norm,
                policy.memory_size,
            )
            for _ in range(2)
        )
        if isinstance(self.values, CategoricalValues):
            for layer in self.critics.modules():
                if isinstance(layer, OutputLayer):
                    layer.bias.data.copy_(self.values.initial_logits())
        self._constrain_critics()
        self.targets = make_target(self.critics)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.first_temperature)))
        self._target_entropy = config.entropy_for(size)

    def optimizers(self, learning_rate: float) -> dict[str, Optimizer]:
        """Puts the temperature with the actor, since both losses need the same sampled actions.

        The critics' loss trains the recurrent core, which actor and critics share. The actor could
        not: its gradient says what to remember only once the critics know it.
        """
        actor_parameters = [*self.policy.actor.parameters(), self.log_temperature]
        critic_parameters = list(self.critics.parameters())
        if self.policy.memory:
            critic_parameters += self.policy.memory.parameters()
        factor = _UNIT_NORM_RATE if self._is_categorical else 1
        return {
            "critic": self.make_optimizer(critic_parameters, learning_rate * factor),
            "actor": self.make_optimizer(actor_parameters, learning_rate),
        }

    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        config = self.config
        batch.rewards = self.values.scale_rewards(batch.fields, batch.rewards)
        fading = Schedule(start=1, end=0, steps=config.imitation_steps or 1)
        cloning = context.value_of(fading) if config.imitation_steps else 0.0
        actor_loss = functools.partial(self._actor_loss, batch, cloning)
        for epoch in range(context.updates * config.epochs, (context.updates + 1) * config.epochs):
            if self._has_batch_norm:
                self._measure_targets(batch, context)
            targets = compute_targets(batch, context, functools.partial(self._target, batch))
            critic_loss = functools.partial(self._critic_loss, batch, targets)
            for count, steps in enumerate(context.epoch(batch), epoch * config.minibatches):
                context.step("critic", critic_loss, steps)
                if count % config.policy_delay == 0:
                    context.step("actor", actor_loss, steps)
            self._constrain_critics()
            soft_update(self.targets, self.critics, 1 - (1 - config.tau) ** config.minibatches)

    def _constrain_critics(self) -> None:
        if self._is_categorical:
            for critic in self.critics:
                normalize_weights(critic.get_submodule("layers"))

    def _measure_targets(self, batch: Trajectories, context: UpdateContext) -> None:
        """Gives the target critics the batch statistics that a minibatch has."""
        rows = torch.arange(min(len(batch), context.chunk_steps), device=batch.rewards.device)
        steps = Steps(rows[:, None], rows[:, None] % batch.rewards.shape[1])
        with measuring_statistics(self.targets):
            self.targets(self._inputs(batch.observations(steps)), _taken_actions(batch, steps))

    def _inputs(self, observations: Tensors) -> Tensors:
        inputs: Tensors = self.policy.inputs(flatten_steps(observations), for_critic=True)
        return inputs

    def _recall(self, batch: Trajectories, steps: Steps) -> tuple[Tensor | None, Tensor | None]:
        """Returns the recurrent core's outputs for the steps' observations and their next ones."""
        memory = self.policy.memory
        return memory.unroll(self.policy.inputs, batch, steps) if memory else (None, None)

    def _target(self, batch: Trajectories, steps: Steps) -> Tensor:
        """Returns the soft Bellman target (equation 3), or its distribution.

        y = r + gamma * (1 - terminated) * (min_i Q_target_i(s', a') - alpha * log pi(a'|s'))

        Here a' ~ pi(.|s'), and alpha is the temperature. With `n_step`, r sums that many discounted
        rewards and entropy bonuses, and s' follows the last.
        """
        seen = batch.next_observations(steps)
        inputs = self._inputs(seen)
        _, memory = self._recall(batch, steps)
        actions, log_probs = self.policy(inputs, memory, observations=flatten_steps(seen))
        outputs = self.targets(inputs, actions, memory)
        first, second = self.values.mean(outputs)
        lower = outputs[0].where((first < second)[:, None], outputs[1])
        bonuses = -self.log_temperature.exp() * log_probs
        parts = look_ahead(batch, steps, lower, bonuses, self.config.gamma, *self._n_step())
        return self.values.backup(*parts)

    def _n_step(self) -> tuple[int, Tensor | bool]:
        """Returns the number of steps in a target, and whether more than one applies yet."""
        if self.config.n_step is None and isinstance(self.values, CategoricalValues):
            return _STEPS_WITH_TERMINATIONS, self.values.has_seen_termination
        return self.config.n_step or 1, True

    def _critic_loss(self, batch: Trajectories, targets: Tensor, steps: Steps) -> Tensors:
        """Returns sum_i (Q_i(s, a) - y)^2 / 2 (equation 5), or the sum of the cross-entropies."""
        inputs = self._inputs(batch.observations(steps))
        memory, _ = self._recall(batch, steps)
        outputs = self.critics(inputs, _taken_actions(batch, steps), memory)
        losses = self.values.loss(outputs, targets[steps].flatten(0, 1)).sum(0)
        return {"loss": losses, "value_loss": losses.detach() / 2}

    def _actor_loss(self, batch: Trajectories, cloning: float, steps: Steps) -> Tensors:
        """Returns the actor's loss plus the temperature's (equations 7 and 18), with a ~ pi(.|s).

            actor       = alpha * log pi(a|s) - min_i Q_i(s, a)
            temperature = log(alpha) * (-log pi(a|s) - target_entropy)

        The paper's temperature loss has alpha where this has its logarithm. For a demonstrated
        action d, the actor's loss gains a cloning term with a Q-filter (Nair et al., 2018):

            (cloning + imitation_weight * [Q(s, d) > Q(s, a)]) * mean |Q| * (greedy(s) - d)^2
        """
        seen = flatten_steps(batch.observations(steps))
        inputs = self.policy.inputs(seen, for_critic=True)
        with torch.no_grad():
            memory, _ = self._recall(batch, steps)
        actions, log_probs = self.policy(inputs, memory, observations=seen)
        with using_running_statistics(self.critics):
            values = self.values.mean(self.critics(inputs, actions, memory)).amin(0)
        temperature = self.log_temperature.detach().exp()
        policy = temperature * log_probs - values
        if batch.demonstrated is not None and (cloning or self.config.imitation_weight):
            errors, is_better = self._compare(
                _taken_actions(batch, steps), seen, inputs, memory, values
            )
            weights = cloning + self.config.imitation_weight * is_better
            weights = weights * batch.demonstrated[steps].flatten() * values.detach().abs().mean()
            policy = policy + weights * errors
        entropy = -log_probs.detach()
        return {
            "loss": policy + self.log_temperature * (entropy - self._target_entropy),
            "policy_loss": policy,
            "action_value": self.values.unscale(values.detach()),
            "entropy": entropy,
            "temperature": temperature,
        }

    def _compare(
        self, shown: Tensor, seen: Tensors, inputs: Tensors, memory: Tensor | None, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the squared error to each `shown` action, and whether its Q exceeds `values`."""
        with torch.no_grad(), using_running_statistics(self.critics):
            is_better = self.values.mean(self.critics(inputs, shown, memory)).amin(0) > values
        greedy, _ = self.policy(inputs, memory, greedy=True, observations=seen)
        return (greedy - shown).square().mean(1), is_better


def _taken_actions(batch: Trajectories, steps: Steps) -> Tensor:
    """Returns the recorded actions of all heads, (N, size)."""
    return torch.cat([actions[steps] for actions in batch.actions.values()], 2).flatten(0, 1)
