"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al., 2018).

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

_LOG_DEVIATIONS = (-10.0, 2.0)


def squashed_gaussian(mean: Tensor, log_deviation: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions (N, size) and their log-densities (N,): Haarnoja et al. (2018), appendix C."""
    raw = mean + noise * log_deviation.exp()
    log_densities = -0.5 * (noise.square() + math.log(math.tau)) - log_deviation
    # This is log(1 - tanh²), in a form that stays finite where tanh rounds to 1.
    log_slopes = 2 * (math.log(2) - raw - softplus(-2 * raw))
    return raw.tanh(), (log_densities - log_slopes).sum(-1)


class SquashedGaussian(Policy):
    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        self._sizes = [head.size for head in self.spaces.actions.values()]
        self.action_size = sum(self._sizes)
        self.actor = FeedForward(self.inputs, 2 * self.action_size)

    def forward(self, inputs: Tensors, greedy: bool = False) -> tuple[Tensor, Tensor]:
        """All heads' actions as one tensor, through which a gradient flows, and log-densities."""
        mean, log_deviation = self.actor(inputs).chunk(2, 1)
        noise = torch.zeros_like(mean) if greedy else torch.randn_like(mean)
        return squashed_gaussian(mean, log_deviation.clamp(*_LOG_DEVIATIONS), noise)

    def act(self, observations: Tensors, state: Tensor | None, greedy: bool) -> Decision:
        actions, log_probs = self(self.inputs(observations), greedy)
        # A NaN observation must not come back as an action.
        by_head = actions.nan_to_num().split(self._sizes, 1)
        return Decision(dict(zip(self.spaces.actions, by_head, strict=True)), log_probs)


class TwinCritics(nn.ModuleList):
    def forward(self, inputs: Tensors, actions: Tensor) -> Tensor:
        """(N, 2)"""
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
        """The temperature goes with the actor, since both losses need the same sampled actions."""
        acting = [*self.policy.parameters(), self.log_temperature]
        return {
            "critic": self.make_optimizer(self.critics.parameters(), learning_rate),
            "actor": self.make_optimizer(acting, learning_rate),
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
        """Equations 3 and 5."""
        seen = batch.transitions(steps)
        with torch.no_grad():
            following = self.policy.inputs(seen.next_observations, for_critic=True)
            actions, log_probs = self.policy(self.policy.inputs.of_policy(following))
            soft_values = self.targets(following, actions).amin(1)
            soft_values -= self.log_temperature.exp() * log_probs
            targets = seen.rewards + self.config.gamma * soft_values.masked_fill(seen.terminated, 0)
        taken = torch.cat(list(seen.actions.values()), 1)
        values = self.critics(self.policy.inputs(seen.observations, for_critic=True), taken)
        losses = value_loss(values, targets[:, None].expand_as(values))
        return {"loss": losses.sum(1), "value_loss": losses.mean(1), "action_value": values.mean(1)}

    def _actor_loss(self, batch: Trajectories, steps: Steps) -> Tensors:
        """Equations 7 and 18, the latter in the temperature's logarithm."""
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
