"""Soft actor-critic (Haarnoja et al., 2018) here has twin critics and a learned temperature.

The critics have layer norm, and step more often than the actor.
"""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ...nets.feed_forward import FeedForward
from ...nets.layers import make_target, soft_update
from ...nets.tensors import Tensors
from ..agent import Agent, Decision, Optimizer, Policy, UpdateContext
from ..losses import value_loss
from ..spec import RunSpec
from ..trajectories import Steps, Trajectories, flatten_steps
from .config import SacConfig

_LOG_STD_BOUNDS = (-10.0, 2.0)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns actions, (N, size), and their log-densities, (N,), as in the paper's appendix C.

    a           = tanh(u),  with u = mean + noise * std
    log pi(a|s) = sum(log N(u; mean, std) - log(1 - tanh(u)^2))
    """
    raw = mean + noise * log_std.exp()
    log_densities = -0.5 * (noise.square() + math.log(math.tau)) - log_std
    # This is log(1 - tanh²), in a form that stays finite where tanh rounds to 1.
    log_jacobians = 2 * (math.log(2) - raw - softplus(-2 * raw))
    return raw.tanh(), (log_densities - log_jacobians).sum(-1)


class SquashedGaussian(Policy):
    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        self._sizes = [head.size for head in self.spaces.actions.values()]
        self.action_size = sum(self._sizes)
        self.actor = FeedForward(self.inputs, 2 * self.action_size)

    def forward(self, inputs: Tensors, greedy: bool = False) -> tuple[Tensor, Tensor]:
        """Returns all heads' reparameterised actions, (N, size), and their log-densities, (N,)."""
        mean, log_std = self.actor(inputs).chunk(2, 1)
        noise = torch.zeros_like(mean) if greedy else torch.randn_like(mean)
        return squashed_gaussian(mean, log_std.clamp(*_LOG_STD_BOUNDS), noise)

    def act(self, observations: Tensors, state: Tensor | None, greedy: bool) -> Decision:
        actions, log_probs = self(self.inputs(observations), greedy)
        # A NaN observation must not come back as an action.
        by_head = actions.nan_to_num().split(self._sizes, 1)
        return Decision(dict(zip(self.spaces.actions, by_head, strict=True)), log_probs)


class TwinCritics(nn.ModuleList):
    def forward(self, inputs: Tensors, actions: Tensor) -> Tensor:
        """Returns both critics' action values, (N, 2)."""
        return torch.cat([critic(inputs, actions) for critic in self], 1)


class Sac(Agent[SquashedGaussian, SacConfig]):
    policy_type = SquashedGaussian
    config_type = SacConfig

    def __init__(self, policy: SquashedGaussian, config: SacConfig) -> None:
        super().__init__(policy, config)
        size = policy.action_size
        self.critics = TwinCritics(
            FeedForward(policy.inputs, 1, size, layer_norm=True) for _ in range(2)
        )
        self.targets = make_target(self.critics)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.initial_temperature)))
        self._target_entropy = -size if config.target_entropy is None else config.target_entropy

    def optimizers(self, learning_rate: float) -> dict[str, Optimizer]:
        """Puts the temperature with the actor, since both losses need the same sampled actions."""
        actor_parameters = [*self.policy.parameters(), self.log_temperature]
        return {
            "critic": self.make_optimizer(self.critics.parameters(), learning_rate),
            "actor": self.make_optimizer(actor_parameters, learning_rate),
        }

    def update(self, batch: Trajectories, context: UpdateContext) -> None:
        config = self.config
        earlier_steps = context.updates * config.epochs * config.minibatches
        critic_loss = functools.partial(self._critic_loss, batch)
        actor_loss = functools.partial(self._actor_loss, batch)
        for count, steps in enumerate(context.minibatches(), earlier_steps):
            context.step("critic", critic_loss, steps)
            if count % config.policy_delay == 0:
                context.step("actor", actor_loss, steps)
            soft_update(self.targets, self.critics, config.tau)

    def _critic_loss(self, batch: Trajectories, steps: Steps) -> Tensors:
        """Returns the soft Bellman error of both critics (the paper's equations 3 and 5).

        y    = r + gamma * (1 - terminated) * (min_i Q_target_i(s', a') - alpha * log pi(a'|s'))
        loss = sum_i (Q_i(s, a) - y)^2 / 2,  with a' ~ pi(.|s') and the temperature alpha
        """
        transitions = batch.transitions(steps)
        with torch.no_grad():
            next_inputs = self.policy.inputs(transitions.next_observations, for_critic=True)
            next_actions, log_probs = self.policy(self.policy.inputs.of_policy(next_inputs))
            soft_values = self.targets(next_inputs, next_actions).amin(1)
            soft_values -= self.log_temperature.exp() * log_probs
            soft_values = soft_values.masked_fill(transitions.terminated, 0)
            targets = transitions.rewards + self.config.gamma * soft_values
        taken = torch.cat(list(transitions.actions.values()), 1)
        values = self.critics(self.policy.inputs(transitions.observations, for_critic=True), taken)
        losses = value_loss(values, targets[:, None].expand_as(values))
        return {"loss": losses.sum(1), "value_loss": losses.mean(1), "action_value": values.mean(1)}

    def _actor_loss(self, batch: Trajectories, steps: Steps) -> Tensors:
        """Returns the actor's loss plus the temperature's (equations 7 and 18), with a ~ pi(.|s).

            actor       = alpha * log pi(a|s) - min_i Q_i(s, a)
            temperature = log(alpha) * (-log pi(a|s) - target_entropy)

        The paper's temperature loss has alpha where this has its logarithm.
        """
        inputs = self.policy.inputs(flatten_steps(batch.observations(steps)), for_critic=True)
        actions, log_probs = self.policy(self.policy.inputs.of_policy(inputs))
        temperature = self.log_temperature.exp().detach()
        policy = temperature * log_probs - self.critics(inputs, actions).amin(1)
        entropy = -log_probs.detach()
        return {
            "loss": policy + self.log_temperature * (entropy - self._target_entropy),
            "policy_loss": policy,
            "entropy": entropy,
            "temperature": temperature.expand_as(entropy),
        }
