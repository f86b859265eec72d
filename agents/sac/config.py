"""This module has the settings of SAC."""

from typing import Literal

from ...core.errors import ConfigError
from ...core.settings import Count, Fraction, NonNegativeInt, NotNegative, Positive, Raw, merge
from ...core.spaces import Spaces
from ...nets.config import NetworkConfig
from ..config import BUFFER, AgentConfig, BaseConfig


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

    critic: Literal["categorical", "layer_norm", "plain"] = "categorical"
    """A `categorical` critic learns a distribution of the return, and scales rewards itself.

    It has batch norm, weights of unit norm, and three times the learning rate. The others learn by
    the squared error, in the task's own units: `plain` as in the SAC paper, and `layer_norm` with
    layer norm.
    """
    batch_steps: Count = 4096
    """One update samples this many steps from the buffer.

    With an unroll of 16, a minibatch of 256 then has one step from each sampled trajectory.
    """
    max_gradient_norm: Positive = 100.0
    """Each optimiser's gradient is clipped to this norm."""
    n_step: Count | None = None
    """A target sums this many rewards before it bootstraps, or fewer at a trajectory's end.

    The default is 1. With a categorical critic it becomes 3 once an episode has terminated, so that
    news of a fall travels faster.
    """
    tau: Fraction = 0.04
    """The target critics move this fraction of the way to the critics for each step.

    They make the moves of a whole pass over the batch together, at its end.
    """
    policy_delay: Count = 2
    """The critics take this many steps for each step of the actor and the temperature."""
    imitation_weight: NotNegative = 0.1
    """With `demonstrations`, the actor imitates those actions that the critics prefer to its own.

    This weighs the squared error, as a share of the mean absolute action value.
    """
    imitation_steps: NonNegativeInt = 10_000
    """Until this step it imitates all of them too, with a weight that falls from 1 to 0.

    Critics overrate the actor until it has itself been where the demonstrations go.
    """
    initial_temperature: Positive | None = None
    """The temperature, which weighs the entropy and is learnt, starts at this value.

    The default is 0.01 with a categorical critic, whose rewards are scaled, and otherwise 0.1.
    """
    target_entropy: float | None = None
    """The temperature holds the entropy of actions, scaled to ±1, at this value.

    The default is minus the action's size, or half of that with a categorical critic.
    """

    base: BaseConfig | None = None
    """`start_from` fills this in for an earlier policy that SAC keeps frozen, and corrects."""

    @property
    def first_temperature(self) -> float:
        return self.initial_temperature or (0.01 if self.critic == "categorical" else 0.1)

    def entropy_for(self, action_size: int) -> float:
        """Returns the target entropy for actions of this size."""
        if self.target_entropy is not None:
            return self.target_entropy
        return -action_size / 2 if self.critic == "categorical" else -action_size

    @classmethod
    def defaults(cls, spaces: Spaces) -> Raw:
        algorithm = {
            "optimizer": "muon",
            "muon_scale": 3.0,
            "learning_rate": {"start": 1e-3, "end": 1e-4},
        }
        network: Raw = {"normalize_observations": True}
        if not spaces.has_planes:
            network["hidden"] = 128
        own = {"actor": {"envs": 4, "unroll": 16}, "network": network, "algorithm": algorithm}
        return merge(super().defaults(spaces), own)

    def check(self, spaces: Spaces, network: NetworkConfig) -> None:
        for name, head in spaces.actions.items():
            if head.kind != "continuous":
                raise ConfigError(
                    f"SAC needs Box actions, and {name!r} is not one. Set algorithm.type to ppo."
                )
        if network.initial_deviation:
            raise ConfigError("SAC works out its own deviations: remove network.initial_deviation.")
