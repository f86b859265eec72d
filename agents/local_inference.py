"""Runs a policy in this process, from arrays to arrays."""

import contextlib
import copy
import threading
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.machine import usable_cores
from ..nets.devices import choose_device, is_apple, make_repeatable
from ..nets.tensors import unpack_state
from .agent import Policy
from .factory import make_policy
from .inference import Answer, Arrays, Briefing
from .spec import RunSpec, actor_threads


def decode_weights(data: bytes) -> dict[str, Any]:
    return unpack_state(safetensors.torch.load(data))


class LocalInference:
    """Threads may share one: they take turns."""

    def __init__(self, policy: Policy, seed: int | None = None) -> None:
        """With a `seed` it has random numbers of its own, which no environment can seed."""
        self.policy = policy.eval()
        self.version = 0
        self._device = next(chain(policy.parameters(), policy.buffers()), torch.empty(0)).device
        self._lock = threading.Lock()
        self._generator = torch.default_generator
        if self._device.type == "cuda":
            self._generator = torch.cuda.default_generators[self._device.index]
        self._random_state = None
        if seed is not None and not is_apple(self._device):  # torch keeps that generator private
            self._random_state = torch.Generator(self._device).manual_seed(seed).get_state()

    @classmethod
    def for_run(cls, spec: RunSpec, ticket: int, seed: int) -> "LocalInference":
        """On the device that `actor.device` names. It has no weights yet."""
        device = choose_device(spec.actor.device, "actor.device", ticket)
        if spec.lockstep:
            make_repeatable(device)
        policy = make_policy(spec, device).requires_grad_(False)
        torch.manual_seed(seed)
        torch.set_num_threads(actor_threads(spec, usable_cores()))
        return cls(policy, seed)

    @torch.inference_mode()  # a buffer that `act` replaced can be written only in this mode
    def load(self, tensors: dict[str, Any], version: int) -> None:
        with self._lock:
            self.policy.load_state_dict(tensors)
            self.version = version

    def with_weights(self, tensors: dict[str, Any], seed: int) -> "LocalInference":
        """Another, for a copy of the policy."""
        with torch.inference_mode():
            other = LocalInference(copy.deepcopy(self.policy), seed)
        other.load(tensors, 0)
        return other

    def brief(self, envs: int, ticket: int) -> Briefing:
        inputs, reported = self.policy.exploration(envs, ticket)
        extras = self.policy.config.extras(self.policy.spaces)
        return Briefing(_to_arrays(inputs), reported, extras)

    @torch.inference_mode()
    def act(self, observations: Arrays, state: Array | None, greedy: bool) -> Answer:
        seen = {name: self._tensor(array) for name, array in observations.items()}
        before = None if state is None else self._tensor(state)
        with self._lock, self._own_random_numbers():
            decision = self.policy.act(seen, before, greedy)
            version = self.version
        if (decision.state is None) != (state is None):
            raise ConfigError(
                f"{type(self.policy).__name__} must return a state if, and only if, it is given "
                "one. Change network.memory."
            )
        records = _to_arrays({"log_prob": decision.log_probs, **decision.extras})
        after = None if decision.state is None else decision.state.float().cpu().numpy()
        return Answer(_to_arrays(decision.actions), records, after, version)

    def priorities(self, unroll: Arrays) -> Array | None:
        found = self.policy.priorities({k: torch.from_numpy(v) for k, v in unroll.items()})
        return None if found is None else found.cpu().double().numpy()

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

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device)


def _to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: values.cpu().numpy() for name, values in tensors.items()}
