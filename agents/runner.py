"""Runs a network on a group of environments, keeping each one's frame stack and memory."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..nets.inputs import Tensors
from .actor_critic import Network
from .spec import RunSpec

Array = NDArray[Any]


class PolicyRunner:
    def __init__(self, network: Network, spec: RunSpec, count: int) -> None:
        self.observations: dict[str, Array] = {}
        """What the network sees next."""
        self.state = None
        """Of the memory, before it sees them."""
        if network.memory is not None:
            self.state = torch.zeros(count, network.memory.state_size, device=network.device)
        self.epsilons = None
        """With action values: each environment's chance of a random action."""
        if spec.q:
            self.epsilons = torch.full((count,), spec.q.exploration.least, device=network.device)
        self.values = self.taken_values = torch.empty(0)
        """Of the last `act`, if the run needs them: of the state or best action, and that taken."""
        self._needs_values = spec.sends_values
        self._network, self._frames = network.eval(), spec.env.frame_stack

    def observe(self, observations: dict[str, Array], starts: NDArray[np.bool_]) -> None:
        """An episode that starts here gets no memory, and a stack of its first frame."""
        self.observations = self._stacked(observations, starts)
        if self.state is not None and starts.any():
            self.state = self.state.masked_fill(self._tensor(starts)[:, None], 0)

    def _stacked(self, frames: dict[str, Array], starts: NDArray[np.bool_]) -> dict[str, Array]:
        seen = dict(frames)
        if self._frames > 1:
            for name in self._network.inputs.parts:
                frame = frames[name]
                stack = self.observations[name] if self.observations else self._repeat(frame)
                seen[name] = np.concatenate((stack[..., frame.shape[-1] :], frame), -1)
                seen[name][starts] = self._repeat(frame[starts])
        return seen

    def _repeat(self, frame: Array) -> Array:
        return np.concatenate([frame] * self._frames, -1)

    def _tensor(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._network.device)

    def _think(self, seen: dict[str, Array]) -> tuple[torch.Tensor, Tensors, torch.Tensor | None]:
        """The features, the observations on the device, and the memory's next state."""
        network, state = self._network, None
        observations = {name: self._tensor(array) for name, array in seen.items()}
        features = network.encode(observations, for_values=self._needs_values)
        if network.memory is not None:
            state = network.memory(features, self.state)
            features = network.memory.output(state)
        return features, observations, state

    @torch.inference_mode()
    def act(self, greedy: bool = False) -> tuple[dict[str, Array], Array]:
        """Actions by head, and their log-probabilities."""
        features, masks, self.state = self._think(self.observations)
        if self.epsilons is None:
            distribution = self._network.distribution(features, masks)
            actions = distribution.mode() if greedy else distribution.sample()
            if self._needs_values:
                self.values = self._network.values(features)
        else:
            values = self._network.action_values(features, masks)
            distribution, best = values.exploring(self.epsilons), values.best()
            actions = best if greedy else distribution.sample()
            self.taken_values, self.values = values.of(actions), values.of(best)
        log_probs = distribution.log_prob(actions).cpu().numpy()
        return {name: chosen.cpu().numpy() for name, chosen in actions.items()}, log_probs

    @torch.inference_mode()
    def look_ahead(self, frames: dict[str, Array]) -> torch.Tensor:
        """What `values` would be if every episode went on with these. It changes nothing."""
        going_on = np.zeros(len(self.values), np.bool_)
        features, masks, _ = self._think(self._stacked(frames, going_on))
        if self.epsilons is None:
            return self._network.values(features)
        values = self._network.action_values(features, masks)
        return values.of(values.best())
