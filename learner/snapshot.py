"""Copies tensors off the device without waiting, for a background thread to serialise."""

from collections.abc import Collection

import safetensors.torch
import torch
from torch import Tensor

from ..core.errors import HeadraceError
from ..core.state_names import ASIDE
from ..nets.tensors import Tensors


class NonFiniteError(HeadraceError):
    pass


class FiniteCheck:
    """Finds weights that have diverged. A buffer may be infinite, as a mask or a bound is."""

    def __init__(self, initial: Tensors, buffers: Collection[str] = ()) -> None:
        self._buffers = buffers
        self._exempt: set[str] = set()
        self._exempt = {name for name in initial if self.has_diverged(name, initial[name])}

    def has_diverged(self, name: str, tensor: Tensor) -> bool:
        is_old = name.startswith(ASIDE)  # the pool's weights were checked when they were new
        if is_old or name in self._exempt or not tensor.is_floating_point():
            return False
        values = tensor.float() if tensor.element_size() == 1 else tensor  # float8 has few kernels
        return bool(values.isnan().any() if name in self._buffers else not values.isfinite().all())


class Snapshot:
    def __init__(self, tensors: Tensors, check: FiniteCheck | None = None) -> None:
        self._tensors = {
            name: tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True)
            for name, tensor in tensors.items()
        }
        self._check = check
        self._copied = None
        if any(tensor.is_cuda for tensor in tensors.values()):
            self._copied = torch.cuda.current_stream().record_event()

    def to_bytes(self) -> bytes:
        """Serialises the tensors, and refuses any that fails the check."""
        if self._copied:
            self._copied.synchronize()
        for name, tensor in self._tensors.items():
            if self._check and self._check.has_diverged(name, tensor):
                raise NonFiniteError(
                    f"{name!r} is no longer finite, so these weights were neither published nor "
                    "saved. Lower algorithm.learning_rate, and resume from the last checkpoint."
                )
        return safetensors.torch.save({name: t.contiguous() for name, t in self._tensors.items()})
