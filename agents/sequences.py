"""Trains a recurrent core on replayed trajectories, as in R2D2 (Kapturowski et al., 2019).

A stored recurrent state comes from older weights. So each trajectory also holds the observations of
up to `actor.burn_in` earlier steps, and the state from before those. Running the core over them,
with no gradient, gives a state that suits the present weights. That is the burn-in.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core.errors import ConfigError
from ..nets.encoders import count_features, encode, make_encoder
from ..nets.inputs import Inputs
from ..nets.layers import evaluating
from ..nets.recurrent import RecurrentCore
from ..nets.tensors import Tensors
from .fields import burn_in_name
from .trajectories import Steps, Trajectories, flatten_steps


@torch.no_grad()
def initial_state(
    core: RecurrentCore,
    encoder: Callable[[Tensors], Tensor],
    batch: Trajectories,
    steps: Steps,
    is_stored: bool = True,
) -> Tensor:
    """Returns the recurrent state before each trajectory's first step, (n, state size).

    Args:
        core: the recurrent core.
        encoder: maps observations, (n, length, ...), to the core's inputs, (n, length, features).
            Some are padding, so it should run in eval mode.
        batch: the trajectories.
        steps: (n, T), whole trajectories.
        is_stored: whether the actors ran this core. If not, its burn-in starts from zero.
    """
    rows = steps.rows[:, 0]
    counts = batch.fields.get(burn_in_name("steps"))
    state = batch.fields["memory" if counts is None else burn_in_name("memory")][rows, 0]
    if not is_stored:
        state = torch.zeros_like(state)
    if counts is None:
        return state
    features = encoder(batch.burn_in_observations(steps))
    no_starts = features.new_zeros(features.shape[:2], dtype=torch.bool)
    outputs = core.unroll(features, state, no_starts, 0)
    states = torch.cat((state[:, None], core.states(features, state, no_starts, outputs)), 1)
    return states[torch.arange(len(rows), device=rows.device), counts[rows, 0]]


class SequenceFeatures(NamedTuple):
    """These are a recurrent core's outputs for the N = n x T steps of some whole trajectories.

    Both tensors are (N, `network.memory_size`), in the order of `Trajectories.transitions`.
    """

    features: Tensor
    next_features: Tensor
    """These follow each step's next observation, and have no gradient.

    After a truncation that is the episode's last observation. Do not use them after a termination.
    """


class RecurrentEncoder(nn.Module):
    """This network is the encoder of `network.type`, followed by the core of `network.memory`.

    Call it in `Policy.act`, and use `unroll` in a loss.
    """

    def __init__(self, inputs: Inputs, for_critic: bool = False) -> None:
        """Builds the network.

        Args:
            inputs: the policy's `inputs`.
            for_critic: whether this is a critic's network, which also sees `network.critic_only`.
                Actors do not run it, so it has no stored state, and its burn-in starts from zero.
        """
        super().__init__()
        self._config = config = inputs.config
        if not config.state_size:
            raise ConfigError("This agent is recurrent. Set network.memory to lstm or gru.")
        self._for_critic = for_critic
        example = inputs.example(for_critic)
        self.encoder = make_encoder(config, example)
        size = count_features(self.encoder, config, example)
        self.core = RecurrentCore(config.memory, size, config.memory_size)
        self.size = config.memory_size
        """The network has this many output features."""

    def forward(self, inputs: Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        """Maps the result of `Inputs` and a state to features, (N, size), and the next state."""
        state = self.core(encode(self.encoder, self._config, inputs), state)
        return self.core.output(state), state

    def unroll(self, inputs: Inputs, batch: Trajectories, steps: Steps) -> SequenceFeatures:
        """Runs the burn-in, and then whole trajectories, resetting the state between episodes.

        Args:
            inputs: the policy's `inputs`.
            batch: the trajectories.
            steps: (n, T), a minibatch from `UpdateContext.minibatches`.
        """

        def encoder(observations: Tensors) -> Tensor:
            shape = next(iter(observations.values())).shape[:2]
            converted = inputs(flatten_steps(observations), self._for_critic)
            return encode(self.encoder, self._config, converted).view(*shape, -1)

        core = self.core
        with evaluating(self):
            state = initial_state(core, encoder, batch, steps, is_stored=not self._for_critic)
        longer = steps.with_successor()
        core_inputs = (encoder(batch.observations(longer)), state, batch.starts[longer])
        outputs = core.unroll(*core_inputs, batch.index.max_starts)
        next_outputs = outputs[:, 1:].detach().flatten(0, 1)
        if truncations := batch.truncations_among(steps):
            truncated, slots = truncations
            with evaluating(self):
                finals = encoder(batch.next_observations(truncated))[:, 0][slots]
                states = core.states(*core_inputs, outputs)[:, :-1]
                finals = core.output(core(finals.flatten(0, 1), states.flatten(0, 1)))
            next_outputs = finals.where(batch.truncated[steps].view(-1, 1), next_outputs)
        return SequenceFeatures(outputs[:, :-1].flatten(0, 1), next_outputs)
