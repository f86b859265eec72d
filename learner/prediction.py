"""Runs the network over stored steps as the actor ran it, with the current weights."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..policy.inputs import Tensors
from ..policy.network import Network
from .advantages import next_values
from .trajectories import Steps, Trajectories


class Prediction(NamedTuple):
    """Each tensor is (n, length), like the steps that it is for."""

    log_probs: Tensor
    """Of the actions that were taken."""
    entropies: Tensors
    """`entropy`, and where there are several heads, `entropy/HEAD` for each."""
    values: Tensor
    next_values: Tensor
    """What each step bootstraps from, with no gradient. Empty unless it was asked for."""


class Predictor:
    def __init__(self, network: Network, chunk: int, check_stop: Callable[[], None]) -> None:
        """At most `chunk` steps go through the encoder at once, with `check_stop` between."""
        self._network, self._chunk, self._check_stop = network, chunk, check_stop
        self._final_features: Tensor | None = None

    def forget_batch(self) -> None:
        self._final_features = None

    def predict(self, batch: Trajectories, steps: Steps, bootstrap: bool) -> Prediction:
        network, memory, length = self._network, self._network.memory, steps.times.shape[1]
        if (bootstrap or memory) and length != batch.rewards.shape[1]:
            raise ValueError("A memory or a bootstrap needs whole trajectories, not single steps.")
        seen = steps
        if bootstrap:
            seen = Steps(steps.rows, torch.cat((steps.times, steps.times[:, -1:] + 1), 1))
        observations = batch.observations(seen)
        flat = {name: values.flatten(0, 1) for name, values in observations.items()}
        states = features = self._encode(flat).view(*seen.times.shape, -1)
        if memory:
            first = batch._fields["memory"][steps.rows[:, 0], 0]
            states = memory.unroll(features, first, batch._fields["starts"][seen])
            features = memory.output(states)
        masks = {name: observations[name][:, :length] for name in batch._masks}
        distribution, values = (
            network.distribution(features[:, :length], masks),
            network.values(features),
        )
        following = values.new_empty(0)
        if bootstrap:
            finals = self._final_values(batch, steps, states[:, :length])
            ends = (batch.terminated[steps], batch.truncated[steps])
            following = next_values(values.detach(), finals, *ends)
        log_probs = distribution.log_prob({name: a[steps] for name, a in batch.actions.items()})
        return Prediction(log_probs, distribution.entropies(), values[:, :length], following)

    def _encode(self, observations: Tensors) -> Tensor:
        """The chunks are even, since batch norm cannot train on a remainder of one."""
        count, features = math.ceil(len(next(iter(observations.values()))) / self._chunk), []
        for chunk in zip(*(v.tensor_split(count) for v in observations.values()), strict=True):
            self._check_stop()
            features.append(self._network.encode(dict(zip(observations, chunk, strict=True))))
        return torch.cat(features)

    @contextlib.contextmanager
    def as_actors_do(self) -> Iterator[None]:
        """With no gradient, no dropout, and batch norm at its running moments."""
        was_training = self._network.training
        self._network.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self._network.train(was_training)

    @torch.no_grad()
    def _final_values(self, batch: Trajectories, steps: Steps, states: Tensor) -> Tensor:
        """Means something only at truncated steps. Their last frames are encoded once a batch."""
        network, slots = self._network, batch._fields["final_slots"][steps]
        if not batch._fields["truncations"].numel():
            return states.new_zeros(slots.shape)
        if self._final_features is None:
            finals = batch._final_observations()
            if network.device.type == "cuda":  # cuDNN tunes itself for each new size, and waits
                count = batch._fields["truncations"].shape[1]
                padded = torch.arange(1 << (count - 1).bit_length(), device=network.device) % count
                finals = {name: values[padded] for name, values in finals.items()}
            with self.as_actors_do():
                self._final_features = self._encode(finals)
        if network.memory is None:
            return network.values(self._final_features)[slots]
        after = network.memory(self._final_features[slots.flatten()], states.flatten(0, 1))
        return network.values(network.memory.output(after)).view(slots.shape)
