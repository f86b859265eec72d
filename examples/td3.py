"""This example is TD3 (Fujimoto et al., 2018) as an agent of your own. Run it from this folder:

headrace train --env Pendulum-v1 --steps 20000 --set algorithm=td3:Td3
"""

import functools

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from headrace.api import ConfigError
from headrace.api.agent import (
    BUFFER,
    Agent,
    AgentConfig,
    Decision,
    Ensemble,
    FeedForward,
    Policy,
    compute_targets,
    flatten_steps,
    make_target,
    soft_update,
)


class Td3Config(AgentConfig):
    """Each field is a key under `algorithm`, beside those that every agent has."""

    plan = BUFFER
    table = {
        "sampler": "uniform",
        "max_steps": 1_000_000,
        "min_size": 64,
        "samples_per_insert": 128,
    }

    batch_steps: PositiveInt = 4096
    max_gradient_norm: PositiveFloat = 100.0
    tau: NonNegativeFloat = 0.01
    policy_delay: PositiveInt = 2
    exploration_noise: NonNegativeFloat = 0.2
    target_noise: NonNegativeFloat = 0.2
    target_noise_clip: NonNegativeFloat = 0.5

    @classmethod
    def defaults(cls, spaces):
        return super().defaults(spaces) | {"actor": {"envs": 4, "unroll": 16}}

    def check(self, spaces, network):
        if [head.kind for head in spaces.actions.values()] != ["continuous"]:
            raise ConfigError("TD3 needs one Box of actions. Set algorithm.type to ppo.")
        if network.memory != "none":
            raise ConfigError("TD3 cannot train a memory. Set network.memory to none.")


class Td3Policy(Policy):
    """Actors get only the policy. Headrace maps its actions from [-1, 1] to the Box's bounds."""

    def __init__(self, spec):
        super().__init__(spec)
        ((self.head, action),) = self.spaces.actions.items()
        self.action_size = action.size
        self.actor = FeedForward(self.inputs, action.size)

    def act(self, observations, state, greedy):
        actions = self.actor(self.inputs(observations)).tanh()
        if not greedy:
            noise = self.config.exploration_noise * torch.randn_like(actions)
            actions = (actions + noise).clamp(-1, 1)
        return Decision({self.head: actions}, log_probs=actions.new_zeros(len(actions)))


class Td3(Agent):
    policy_type = Td3Policy
    config_type = Td3Config

    def __init__(self, policy, config):
        super().__init__(policy, config)
        self.critics = Ensemble(FeedForward(policy.inputs, 1, policy.action_size) for _ in range(2))
        self.target_critics = make_target(self.critics)
        self.target_actor = make_target(policy.actor)

    def optimizers(self, learning_rate):
        return {
            "critic": self.make_optimizer(self.critics.parameters(), learning_rate),
            "actor": self.make_optimizer(self.policy.parameters(), learning_rate),
        }

    def update(self, batch, context):
        config = self.config
        count = config.epochs * config.minibatches
        targets = compute_targets(batch, context, functools.partial(self.target, batch))
        critic_loss = functools.partial(self.critic_loss, batch, targets)
        actor_loss = functools.partial(self.actor_loss, batch)
        for number, steps in enumerate(context.minibatches(), context.updates * count):
            context.step("critic", critic_loss, steps)
            if number % config.policy_delay == 0:
                context.step("actor", actor_loss, steps)
        tau = 1 - (1 - config.tau) ** (count / config.policy_delay)  # for all the actor's steps
        soft_update(self.target_critics, self.critics, tau)
        soft_update(self.target_actor, self.policy.actor, tau)

    def target(self, batch, steps):
        """Returns y = r + gamma * (1 - terminated) * min_i Q_target_i(s', a').

        Here a' = actor_target(s') + noise.
        """
        config = self.config
        transitions = batch.transitions(steps)
        inputs = self.policy.inputs(transitions.next_observations)
        actions = self.target_actor(inputs).tanh()
        noise = config.target_noise * torch.randn_like(actions)
        noise = noise.clamp(-config.target_noise_clip, config.target_noise_clip)
        values = self.target_critics(inputs, (actions + noise).clamp(-1, 1))[..., 0].amin(0)
        return transitions.rewards + config.gamma * values.masked_fill(transitions.terminated, 0)

    def critic_loss(self, batch, targets, steps):
        """Returns terms with an entry for each step. The mean of `loss` is minimised.

        loss = sum_i (Q_i(s, a) - y)^2
        """
        inputs = self.policy.inputs(flatten_steps(batch.observations(steps)))
        values = self.critics(inputs, batch.actions[self.policy.head][steps].flatten(0, 1))[..., 0]
        errors = (values - targets[steps].flatten()).square()
        return {"loss": errors.sum(0), "action_value": values.mean(0)}

    def actor_loss(self, batch, steps):
        """Returns loss = -Q_1(s, actor(s)).

        Its gradient flows through a critic, but a step moves only its own optimiser's parameters.
        """
        inputs = self.policy.inputs(flatten_steps(batch.observations(steps)))
        actions = self.policy.actor(inputs).tanh()
        return {"loss": -self.critics[0](inputs, actions)[:, 0]}
