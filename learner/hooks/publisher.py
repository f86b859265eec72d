"""Sends weights to replay while the next update runs."""

import concurrent.futures
import logging

from ...agents.spec import RunSpec
from ...client.blocking import Client
from ...core.errors import DeadlineError
from ...nets.inputs import Tensors
from ..snapshot import Snapshot

log = logging.getLogger(__name__)

_WAIT_SECONDS = 2.0
_LAST_WAIT_SECONDS = 60.0
"""Nothing follows the last weights, and actors leave only when they have them."""


class WeightsPublisher:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "publisher")
        self._queued: list[concurrent.futures.Future[None]] = []

    def publish(self, tensors: Tensors, version: int, spec: RunSpec, finished: bool) -> None:
        """Takes the place of any weights that are still waiting their turn."""
        self._queued = [future for future in self._queued if not future.cancel()]
        self.check()
        weights = Snapshot(tensors)
        self._queued.append(self._thread.submit(self._send, weights, version, spec, finished))

    def check(self) -> None:
        while self._queued and self._queued[0].done():
            self._queued.pop(0).result()

    def _send(self, weights: Snapshot, version: int, spec: RunSpec, finished: bool) -> None:
        data, metadata = weights.to_bytes(), spec.to_metadata(finished)
        seconds = _LAST_WAIT_SECONDS if finished else _WAIT_SECONDS
        try:
            self._client.publish_weights(data, version, metadata=metadata, timeout=seconds)
        except DeadlineError as error:  # the client goes on trying by itself, while it lives
            if finished:
                log.warning("Actors may not learn that the run has finished. %s", error)

    def close(self) -> None:
        self._thread.shutdown()
