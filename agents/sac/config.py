"""This module has the settings of SAC."""

from ...core.errors import ConfigError
from ...core.settings import Count, Fraction, Positive, Raw, merge
from ...core.spaces import Spaces
from ...nets.config import NetworkConfig
from ..config import BUFFER, AgentConfig


class SacConfig(AgentConfig):
    """SAC adds these settings to those of every agent."""

    plan = BUFFER
    has_own_critic = True
    table = {
        # All priorities are 1, so draws are uniform. But a non-finite trajectory can be given 0.
        "sampler": "prioritized",
        "max_steps": 1_000_000,
        "min_size": 64,
        "samples_per_insert": 128,
    }

    batch_steps: Count = 4096
    """One update samples this many steps from the buffer.

    With an unroll of 16, a minibatch of 256 then has one step from each sampled trajectory.
    """
    max_gradient_norm: Positive = 100.0
    """Each optimiser's gradient is clipped to this norm."""
    tau: Fraction = 0.01
    """The target critics move this fraction of the way to the critics after each step."""
    policy_delay: Count = 2
    """The critics take this many steps for each step of the actor and the temperature."""
    initial_temperature: Positive = 0.1
    """The temperature, which weighs the entropy and is learnt, starts at this value."""
    target_entropy: float | None = None
    """The temperature holds the entropy of actions, scaled to ±1, at this value.

    The default is minus the action's size.
    """

    @classmethod
    def defaults(cls, spaces: Spaces) -> Raw:
        return merge(super().defaults(spaces), {"actor": {"envs": 4, "unroll": 16}})

    def check(self, spaces: Spaces, network: NetworkConfig) -> None:
        for name, head in spaces.actions.items():
            if head.kind != "continuous":
                raise ConfigError(
                    f"SAC needs Box actions, and {name!r} is not one. Set algorithm.type to ppo."
                )
        if network.initial_deviation:
            raise ConfigError("SAC works out its own deviations: remove network.initial_deviation.")
        if network.state_size:
            raise ConfigError(
                "SAC learns from single steps, and cannot train an LSTM or GRU. Set "
                "network.memory to "
                "none, and use env.frame_stack."
            )
