"""Fetches and decodes new weights in the background."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..agents.spec import RunSpec, is_finished
from ..client import Client, DeadlineError
from ..core.retry import retry
from ..core.stopping import POLL_SECONDS, Stop

FINISHED = "the run has finished"
_GONE_SECONDS = 5.0
_FETCH_SECONDS = 300.0
"""Long enough for large weights on a slow link. Closing the client ends the wait."""


class Publication(NamedTuple):
    version: int
    spec: RunSpec
    tensors: dict[str, Any]
    finished: bool


class Watcher:
    def __init__(self, client: Client, decode: Callable[[bytes], dict[str, Any]]) -> None:
        self._client = client
        self._decode = decode
        self._newest: Publication | None = None
        self._failure: Exception | None = None
        self._arrived = threading.Event()
        self.thread = threading.Thread(target=self._watch, name="weights", daemon=True)
        self.thread.start()

    def newest(self) -> Publication | None:
        if self._failure:
            raise self._failure
        return self._newest

    def wait_for(self, version: int, stop: Stop) -> Publication:
        """Waits for that version, or a later one."""
        while not (newest := self.newest()) or newest.version < version:
            stop.check()
            self._arrived.wait(POLL_SECONDS)
            self._arrived.clear()
        return newest

    def wait_for_a_run(self, stop: Stop, may_be_finished: bool) -> Publication:
        """Waits for the weights of a run that has not finished."""

        last_answer = time.monotonic()

        def attempt(seconds: float) -> Publication:
            nonlocal last_answer
            self._arrived.wait(seconds)
            self._arrived.clear()
            if (newest := self.newest()) and not newest.finished:
                return newest
            try:
                self._client.weights_version(timeout=0)
            except DeadlineError:
                if newest and may_be_finished and time.monotonic() - last_answer > _GONE_SECONDS:
                    return newest
                raise  # it says that the server cannot be reached
            last_answer = time.monotonic()
            raise DeadlineError.after(seconds, "a learner to start a run")

        return retry(attempt, stop)

    def _watch(self) -> None:
        version = 0
        while not self._failure:
            try:
                weights = self._client.weights(newer_than=version, timeout=_FETCH_SECONDS)
                version = weights.version
                spec = RunSpec.from_metadata(weights.metadata)
                tensors = self._decode(weights.data)
                self._newest = Publication(version, spec, tensors, is_finished(weights.metadata))
            except DeadlineError:
                continue
            except Exception as error:
                self._failure = error
            self._arrived.set()
