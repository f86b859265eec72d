"""The model of each of a run's policies, and the pool, as one state."""

import copy
import random
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..agents.self_play import OFFERED
from ..core.state_names import under
from ..core.stopping import Stop
from ..experiment.job import Job
from ..nets.state import pack_state, unpack_state
from ..nets.tensors import Tensors
from ..runs.folder import TENSOR_FILES
from .distributed.ranks import Ranks
from .model import Model
from .pool import Pool
from .snapshot import FiniteCheck

_POOL = ":pool"


def published_state(policy: nn.Module, is_rounded: bool) -> Tensors:
    """Vectors and buffers are never rounded: they are small, and may hold means or counts."""
    tensors = pack_state(policy.state_dict())
    for name, weight in policy.named_parameters():
        if is_rounded and weight.ndim > 1 and weight.dtype == torch.float32 and name in tensors:
            tensors[name] = tensors[name].bfloat16()
    return tensors


class Models:
    def __init__(self, job: Job, ranks: Ranks, device: torch.device, stop: Stop) -> None:
        self.device = device
        self.by_policy = {k: Model(own, ranks, device, stop) for k, own in job.policies.items()}
        self.pool = Pool(job.spec.self_play.pool_size) if job.spec.self_play else None
        """Only rank 0 keeps it current."""
        self._job = job
        self._prefix = job.spec.prefix_of
        initial = self.state()
        buffers = {self._prefix(k) + name for k, m in self.by_policy.items() for name in m.buffers}
        self.finite_check = FiniteCheck(initial["policy"] | initial["algorithm"], buffers)

    @property
    def rating(self) -> float | None:
        return self.pool.rating if self.pool else None

    def state(self) -> dict[str, Tensors]:
        """Every tensor, by the file that holds it in a checkpoint."""
        states = {name: model.state() for name, model in self.by_policy.items()}
        files = {f: self._join({k: own[f] for k, own in states.items()}) for f in TENSOR_FILES}
        if self.pool:
            files["algorithm"] |= pack_state({_POOL: self.pool.state()})
        return files

    def load(self, state: dict[str, Tensors]) -> None:
        files = {file: unpack_state(tensors) for file, tensors in state.items()}
        for name, model in self.by_policy.items():
            model.load({f: pack_state(under(self._prefix(name), files[f])) for f in files})
        if self.pool:
            self.pool.load(files["algorithm"][_POOL])

    def join_pool(self, updates: int) -> None:
        assert self.pool
        weights = {
            self._prefix(name) + key: _copied(value)
            for name, model in self.by_policy.items()
            for key, value in model.policy.state_dict().items()
        }
        self.pool.add(updates, weights)

    def published(self, updates: int) -> Tensors:
        """What actors get. One member of the pool goes along, and so the size stays bounded."""
        is_rounded = self._job.learner.publish_bf16
        own = {k: published_state(model.policy, is_rounded) for k, model in self.by_policy.items()}
        tensors = self._join(own)
        if self.pool:
            number = self.pool.draw(random.Random(f"{self._job.spec.seed} {updates}"))
            offer = {"number": number, "weights": self.pool.members[number].weights}
            tensors |= pack_state({OFFERED: offer})
        return tensors

    def _join(self, by_policy: Mapping[str, Tensors]) -> Tensors:
        if len(by_policy) == 1:
            return next(iter(by_policy.values()))
        # Packed again, since extra state refers to its tensors by name.
        states = ((self._prefix(name), unpack_state(own)) for name, own in by_policy.items())
        return pack_state({start + k: v for start, own in states for k, v in own.items()})


def _copied(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
