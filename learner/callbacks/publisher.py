"""Sends weights to replay while the next update runs."""

import concurrent.futures
import logging
from collections.abc import Callable

from ...agents.spec import RunSpec
from ...core.errors import DeadlineError
from ...core.stopping import Ending
from ..model import Snapshot
from ..sources import Source
from ..state import RankState
from .base import Callback, Metrics

log = logging.getLogger(__name__)

_WAIT_SECONDS = 2.0
_LAST_WAIT_SECONDS = 60.0
"""The last weights are retried for this long, since actors exit only once they have them."""


class WeightsPublisher(Callback):
    """The publisher sends the policy's weights from a thread.

    A dataset's feeders get no weights. They hear only that the run has begun, and has finished.
    """

    def __init__(
        self, state: RankState, source: Source, on_failure: Callable[[Exception], None]
    ) -> None:
        """Publishes the first weights.

        If publishing fails, another thread calls `on_failure`. Otherwise the loop would wait for
        data that never comes.
        """
        self._state = state
        self._source = source
        self._on_failure = on_failure
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "publisher")
        self._queued: concurrent.futures.Future[None] | None = None
        if not source.why_over():
            self._publish(finished=False)

    def after_update(self, metrics: Metrics) -> None:
        period = self._source.publish_every
        is_due = period and (self._state.version - self._state.first_version) % period == 0
        if is_due and not self._source.why_over():
            self._publish(finished=False)

    def finish(self) -> None:
        self._publish(finished=True)

    def _publish(self, finished: bool) -> None:
        """Queues the current weights, in place of any that are still waiting to be sent."""
        state = self._state
        if self._queued:
            self._queued.cancel()
        tensors = {}
        if self._source.publish_every:
            tensors = state.models.published(state.counters.updates)
        weights = Snapshot(tensors, state.models.finite_check)
        self._queued = self._thread.submit(self._send, weights, state.version, state.spec, finished)

    def _send(self, weights: Snapshot, version: int, spec: RunSpec, finished: bool) -> None:
        seconds = _LAST_WAIT_SECONDS if finished else _WAIT_SECONDS
        try:
            self._state.client.publish_weights(
                weights.to_bytes(), version, metadata=spec.to_metadata(finished), timeout=seconds
            )
        except DeadlineError as error:  # the client goes on trying by itself, while it lives
            if finished:
                log.warning("Actors may not learn that the run has finished. %s", error)
        except Exception as error:
            self._on_failure(error)

    def close(self, reason: Ending) -> None:
        self._thread.shutdown()
