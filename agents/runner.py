"""Runs a policy on a group of environments, keeping each one's frame stack and recurrent state."""

import contextlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.codec import Array
from ..core.errors import ConfigError
from ..nets.tensors import Tensors
from .agent import Decision, Policy
from .spec import RunSpec

Arrays = dict[str, Array]


class PolicyRunner:
    def __init__(self, policy: Policy, spec: RunSpec, count: int, seed: int | None = None) -> None:
        """With a `seed` it has random numbers of its own, which no environment can seed."""
        self.policy = policy.eval()
        self.version = 0
        """Of the policy's weights."""
        self.observations: Arrays = {}
        """What the policy sees next."""
        self.state = None
        """Recurrent, before it sees them."""
        self._device = next(chain(policy.parameters(), policy.buffers()), torch.empty(0)).device
        self._frames = spec.env.frame_stack
        self._count = count
        if size := spec.network.state_size:
            self.state = torch.zeros(count, size, dtype=torch.float32, device=self._device)
        self._generator = torch.default_generator
        if self._device.type == "cuda":
            self._generator = torch.cuda.default_generators[self._device.index]
        self._random_state = None
        if seed is not None:
            self._random_state = torch.Generator(self._device).manual_seed(seed).get_state()

    @torch.inference_mode()  # a buffer that `act` replaced can be written only in this mode
    def load(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state)

    def observe(self, observations: Arrays, starts: NDArray[np.bool_]) -> None:
        """An episode that starts here gets a blank state, and a stack of its first frame."""
        self.observations = self._stacked(observations, starts)
        if self.state is not None and starts.any():
            self.state = self.state.masked_fill(self._tensor(starts)[:, None], 0)

    def act(self, greedy: bool = False) -> tuple[Arrays, Arrays]:
        """Actions by head, and what else there is to record: `log_prob` and the extras."""
        decision = self._decide(self.observations, greedy)
        self.state = decision.state
        records = {"log_prob": decision.log_probs, **decision.extras}
        return _to_arrays(decision.actions), _to_arrays(records)

    def look_ahead(self, frames: Arrays) -> Array:
        """The extra `value` if every episode went on with these frames. It changes nothing."""
        going_on = np.zeros(self._count, np.bool_)
        decision = self._decide(self._stacked(frames, going_on), greedy=True)
        return decision.extras["value"].cpu().numpy()

    @torch.inference_mode()
    def _decide(self, seen: Arrays, greedy: bool) -> Decision:
        observations = {name: self._tensor(array) for name, array in seen.items()}
        with self._own_random_numbers():
            decision = self.policy.act(observations, self.state, greedy)
        if (decision.state is None) != (self.state is None):
            raise ConfigError(
                f"{type(self.policy).__name__} must return a state if, and only if, it is given "
                "one. Change network.memory."
            )
        return decision

    @contextlib.contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        if self._random_state is None:
            yield
            return
        theirs = self._generator.get_state()
        self._generator.set_state(self._random_state)
        yield
        self._random_state = self._generator.get_state()
        self._generator.set_state(theirs)

    def _stacked(self, frames: Arrays, starts: NDArray[np.bool_]) -> Arrays:
        seen = dict(frames)
        if self._frames > 1:
            for name in self.policy.inputs.parts:
                frame = frames[name]
                stack = self.observations[name] if self.observations else self._repeat(frame)
                seen[name] = np.concatenate((stack[..., frame.shape[-1] :], frame), -1)
                seen[name][starts] = self._repeat(frame[starts])
        return seen

    def _repeat(self, frame: Array) -> Array:
        return np.concatenate([frame] * self._frames, -1)

    def _tensor(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device)


def _to_arrays(tensors: Tensors) -> Arrays:
    return {name: values.cpu().numpy() for name, values in tensors.items()}
