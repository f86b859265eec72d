"""Runs a policy in this process, from arrays to arrays."""

import contextlib
import copy
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from itertools import chain, count
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.machine import usable_cores
from ..envs.names import derive_seed
from ..envs.rows import Arrays
from ..nets.devices import choose_device, is_apple, make_deterministic
from ..nets.tensors import unpack_state
from .agent import Policy
from .factory import make_policy
from .inference import CURRENT, ActingSettings, Answer
from .spec import OFFERED_OPPONENT, RunSpec, actor_threads


def decode_weights(data: bytes) -> dict[str, Any]:
    return unpack_state(safetensors.torch.load(data))


class LocalInference:
    """Runs one policy. Threads may share it: they take turns."""

    def __init__(self, policy: Policy, seed: int | None = None) -> None:
        """Wraps a policy. With a `seed`, it has random numbers that no other code can seed."""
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

    @torch.inference_mode()  # a buffer that `act` replaced can be written only in this mode
    def load(self, tensors: dict[str, Any], version: int) -> None:
        with self._lock:
            self.policy.load_state_dict(tensors)
            self.version = version

    def with_weights(self, tensors: dict[str, Any], version: int, seed: int) -> "LocalInference":
        """Returns the inference of a copy of the policy that has these weights."""
        with self._lock, torch.inference_mode():
            other = LocalInference(copy.deepcopy(self.policy), seed)
        other.load(tensors, version)
        return other

    def acting_settings(self, copies: int, ticket: int) -> ActingSettings:
        inputs, reported = self.policy.exploration(copies, ticket)
        extras = self.policy.config.extras(self.policy.spaces)
        return ActingSettings(_to_arrays(inputs), reported, extras)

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

    def priorities(self, trajectories: Arrays) -> Array | None:
        found = self.policy.priorities({k: torch.from_numpy(v) for k, v in trajectories.items()})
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

    def _tensor(self, array: Array | Tensor) -> Tensor:
        if isinstance(array, Tensor):
            return array.to(self._device)
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device)


class LocalPolicies:
    """All the policies of a run, on the device that `actor.device` names."""

    def __init__(self, spec: RunSpec, ticket: int, seed: int, kept_members: int) -> None:
        """Builds them, with no weights yet. It will keep the pool's last `kept_members` offers."""
        device = choose_device(spec.actor.device, "actor.device", ticket)
        if spec.lockstep:
            make_deterministic(device)
        self.offered = 0
        self._spec = spec
        self._member_seeds = (derive_seed(seed, number, 1) for number in count())
        self._current = {}
        for place, (name, own) in enumerate(spec.policies.items()):
            policy = make_policy(own, device).requires_grad_(False)
            self._current[name] = LocalInference(policy, derive_seed(seed, place) if name else seed)
        self._kept_members = kept_members
        self._members: OrderedDict[int, dict[str, LocalInference]] = OrderedDict()
        torch.manual_seed(seed)
        torch.set_num_threads(actor_threads(spec, usable_cores()))

    def get(self, policy: str, member: int = CURRENT) -> LocalInference:
        """Returns a policy's inference. The offered member stands in for one that is not kept."""
        if member == CURRENT:
            return self._current[policy]
        return (self._members.get(member) or self._members[self.offered])[policy]

    def load(self, tensors: dict[str, Any], version: int) -> None:
        for name, inference in self._current.items():
            inference.load(self._spec.weights_of(name, tensors), version)
        if offer := tensors.get(OFFERED_OPPONENT):
            self._keep(offer["number"], offer["weights"])

    def _keep(self, member: int, weights: dict[str, Any]) -> None:
        if member not in self._members:
            self._members[member] = {
                name: inference.with_weights(
                    self._spec.weights_of(name, weights),
                    member,
                    next(self._member_seeds),
                )
                for name, inference in self._current.items()
            }
        self._members.move_to_end(member)
        self.offered = member
        if len(self._members) > self._kept_members:
            self._members.popitem(last=False)


def _to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: values.cpu().numpy() for name, values in tensors.items()}
