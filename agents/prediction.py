"""Runs the network over stored steps as the actor ran it, with the current weights."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..nets.inputs import Tensors
from .actor_critic import Network
from .dqn.action_values import ActionValues
from .returns import next_values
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
        network, length = self._network, steps.times.shape[1]
        features, masks, finals = self._features(batch, steps, bootstrap)
        distribution = network.distribution(features[:, :length], masks)
        values = network.values(features)
        following = values.new_empty(0)
        if bootstrap:
            last = values[:, 1:] if finals is None else network.values(finals)
            ends = (batch.terminated[steps], batch.truncated[steps])
            following = next_values(values.detach(), last.detach(), *ends)
        log_probs = distribution.log_prob({name: a[steps] for name, a in batch.actions.items()})
        return Prediction(log_probs, distribution.entropies(), values[:, :length], following)

    def action_values(self, batch: Trajectories, steps: Steps) -> tuple[ActionValues, ActionValues]:
        network = self._network
        features, masks, finals = self._features(batch, steps, bootstrap=True)
        with torch.no_grad():
            after = features[:, 1:]
            if finals is not None:
                after = finals.where(batch.truncated[steps][..., None], after)
            following = network.action_values(after, batch._next_masks(steps))
        return network.action_values(features[:, :-1], masks), following

    def _features(
        self, batch: Trajectories, steps: Steps, bootstrap: bool
    ) -> tuple[Tensor, Tensors, Tensor | None]:
        """What the heads take, one step longer for a bootstrap; the masks; and `_finals`."""
        memory, length = self._network.memory, steps.times.shape[1]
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
        return features, masks, self._finals(batch, steps, states) if bootstrap else None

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
    def _finals(self, batch: Trajectories, steps: Steps, states: Tensor) -> Tensor | None:
        """The features of what follows truncated steps, if any. They are encoded once a batch."""
        network, slots = self._network, batch._fields["final_slots"][steps]
        if not batch._fields["truncations"].numel():
            return None
        if self._final_features is None:
            finals = batch._final_observations()
            if network.device.type == "cuda":  # cuDNN tunes itself for each new size, and waits
                count = batch._fields["truncations"].shape[1]
                padded = torch.arange(1 << (count - 1).bit_length(), device=network.device) % count
                finals = {name: values[padded] for name, values in finals.items()}
            with self.as_actors_do():
                self._final_features = self._encode(finals)
        if network.memory is None:
            return self._final_features[slots]
        after = network.memory(self._final_features[slots.flatten()], states[:, :-1].flatten(0, 1))
        return network.memory.output(after).view(*slots.shape, -1)


class Frozen(nn.Module):
    """A copy of the network that is not trained."""

    def __init__(self, original: Predictor) -> None:
        super().__init__()
        self.network = copy.deepcopy(original._network).requires_grad_(False).eval()
        self._original = original
        self._predictor = Predictor(self.network, original._chunk, original._check_stop)

    def refresh(self) -> None:
        """Takes the network's current weights."""
        self.network.load_state_dict(self._original._network.state_dict())
        self._predictor.forget_batch()
