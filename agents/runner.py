"""Runs a policy on a group of environments, keeping each one's frame stack and recurrent state."""

import numpy as np
from numpy.typing import NDArray

from ..core.codec import Array
from .inference import Arrays, Inference
from .spec import RunSpec


class PolicyRunner:
    def __init__(
        self, inference: Inference, spec: RunSpec, count: int, exploration: Arrays | None = None
    ) -> None:
        self.inference = inference
        self.version = 0
        """Of the weights that chose the last actions."""
        self.observations: Arrays = {}
        """What the policy sees next."""
        self.state: Array | None = None
        """Recurrent, before it sees them."""
        if size := spec.network.state_size:
            self.state = np.zeros((count, size), np.float32)
        self._exploration = exploration or {}
        self._frames = spec.env.frame_stack
        self._stacked_parts = [
            name
            for name, part in spec.spaces.observations.items()
            if part.kind != "mask" and self._frames > 1
        ]
        self._count = count

    def observe(self, observations: Arrays, starts: NDArray[np.bool_]) -> None:
        """An episode that starts here gets a blank state, and a stack of its first frame."""
        self.observations = self._stacked(observations, starts)
        if self.state is not None and starts.any():
            self.state = np.where(starts[:, None], np.float32(0), self.state)

    def act(self, greedy: bool = False) -> tuple[Arrays, Arrays]:
        """Actions by head, and what else there is to record: `log_prob` and the extras."""
        answer = self.inference.act(self.observations | self._exploration, self.state, greedy)
        self.state = answer.state
        self.version = answer.version
        return answer.actions, answer.records

    def look_ahead(self, frames: Arrays) -> Array:
        """The extra `value` if every episode went on with these frames. It changes nothing."""
        seen = self._stacked(frames, np.zeros(self._count, np.bool_))
        return self.inference.act(seen | self._exploration, self.state, True).records["value"]

    def _stacked(self, frames: Arrays, starts: NDArray[np.bool_]) -> Arrays:
        seen = dict(frames)
        for name in filter(frames.__contains__, self._stacked_parts):  # acting needs no critic's
            frame = frames[name]
            stack = self.observations[name] if self.observations else self._repeat(frame)
            seen[name] = np.concatenate((stack[..., frame.shape[-1] :], frame), -1)
            seen[name][starts] = self._repeat(frame[starts])
        return seen

    def _repeat(self, frame: Array) -> Array:
        return np.concatenate([frame] * self._frames, -1)
