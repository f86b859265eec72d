"""Copies tensors off the device without waiting, for a background thread to serialise."""

import safetensors.torch
import torch

from ..core.errors import HeadraceError
from ..nets.tensors import Tensors


class NonFiniteError(HeadraceError):
    pass


class Snapshot:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = {
            name: tensor.detach().to("cpu", non_blocking=True, copy=True)
            for name, tensor in tensors.items()
        }
        self._copied = None
        if any(tensor.is_cuda for tensor in tensors.values()):
            self._copied = torch.cuda.current_stream().record_event()

    def to_bytes(self) -> bytes:
        """Serialises the tensors, and refuses any that is not finite."""
        if self._copied:
            self._copied.synchronize()
        for name, tensor in self._tensors.items():
            if not tensor.isfinite().all():
                raise NonFiniteError(
                    f"{name!r} is no longer finite, so these weights were neither published nor "
                    "saved. Lower algorithm.learning_rate, and resume from the last checkpoint."
                )
        return safetensors.torch.save({name: t.contiguous() for name, t in self._tensors.items()})
