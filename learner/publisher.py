"""Sends weights to replay while the next update runs."""

import concurrent.futures
import contextlib

import safetensors.torch
from torch import Tensor, nn

from ..client import Client, DeadlineError
from ..policy.spec import RunSpec

_WAIT_SECONDS = 2.0


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.cpu().contiguous().clone() for name, tensor in module.state_dict().items()}


class Publisher:
    def __init__(self, client: Client, spec: RunSpec) -> None:
        self.version = spec.first_version - 1
        self._client, self._spec = client, spec
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "publisher")
        self._queued: list[concurrent.futures.Future[None]] = []

    def publish(self, policy: nn.Module, finished: bool = False) -> None:
        """Takes the place of any weights that are still waiting their turn."""
        self._queued = [future for future in self._queued if not future.cancel()]
        while self._queued and self._queued[0].done():
            self._queued.pop(0).result()
        self.version += 1
        self._queued.append(
            self._thread.submit(self._send, copy_weights(policy), self.version, finished)
        )

    def _send(self, tensors: dict[str, Tensor], version: int, finished: bool) -> None:
        data, metadata = safetensors.torch.save(tensors), self._spec.to_metadata(finished)
        with contextlib.suppress(DeadlineError):  # the client goes on trying by itself
            self._client.publish_weights(data, version, metadata=metadata, timeout=_WAIT_SECONDS)

    def close(self) -> None:
        self._thread.shutdown()
