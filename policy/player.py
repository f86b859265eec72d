"""Runs a network on a group of environments, keeping each one's frame stack and memory."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .network import Network
from .spec import RunSpec

Array = NDArray[Any]


class Player:
    def __init__(self, network: Network, spec: RunSpec, count: int) -> None:
        self.observations: dict[str, Array] = {}
        """What the network sees next."""
        self.state = None
        """Of the memory, before it sees them."""
        if network.memory is not None:
            self.state = torch.zeros(count, network.memory.state_size, device=network.device)
        self._network, self._frames = network.eval(), spec.env.frame_stack

    def observe(self, observations: dict[str, Array], starts: NDArray[np.bool_]) -> None:
        """An episode that starts here gets no memory, and a stack of its first frame."""
        seen = dict(observations)
        if self._frames > 1:
            for name in self._network.inputs.parts:
                frame = observations[name]
                stack = self.observations[name] if self.observations else self._repeat(frame)
                seen[name] = np.concatenate((stack[..., frame.shape[-1] :], frame), -1)
                seen[name][starts] = self._repeat(frame[starts])
        self.observations = seen
        if self.state is not None and starts.any():
            self.state = self.state.masked_fill(self._tensor(starts)[:, None], 0)

    def _repeat(self, frame: Array) -> Array:
        return np.concatenate([frame] * self._frames, -1)

    def _tensor(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._network.device)

    @torch.inference_mode()
    def act(self, greedy: bool = False) -> tuple[dict[str, Array], Array]:
        """Actions by head, and their log-probabilities."""
        network = self._network
        observations = {name: self._tensor(array) for name, array in self.observations.items()}
        features = network.encode(observations, for_values=False)
        if network.memory is not None:
            self.state = state = network.memory(features, self.state)
            features = network.memory.output(state)
        distribution = network.distribution(features, observations)
        actions = distribution.mode() if greedy else distribution.sample()
        log_probs = distribution.log_prob(actions).cpu().numpy()
        return {name: chosen.cpu().numpy() for name, chosen in actions.items()}, log_probs
