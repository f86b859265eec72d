"""Runs an actor-critic over stored steps as the actor ran it, with the current weights."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..nets.modes import evaluating
from ..nets.tensors import Tensors
from .actor_critic import ActorCritic, Features
from .agent import UpdateContext
from .returns import next_values
from .trajectories import Steps, Trajectories, flatten_steps

_STALE_LAG = 2
"""The actors' values cost no learning at a lag of 1.2, and a fifth more steps at 2.2."""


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


def forget_stale_values(batch: Trajectories) -> None:
    if batch.lag >= _STALE_LAG:
        batch.values = batch.next_values = None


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

    def review(self, batch: Trajectories) -> Prediction:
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
            features = Features.shared(core.unroll(*given, batch.index.most_starts))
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
        slots = batch.index.final_slots[steps]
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
            return Features.shared(network.memory.output(after).view(*slots.shape, -1))
