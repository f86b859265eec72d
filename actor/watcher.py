"""Fetches and decodes new weights in the background."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..agents.spec import RunSpec, is_finished
from ..client import Client, DeadlineError
from ..client.deadline import Deadline, run
from ..client.weights import Fetcher
from ..core.machine import HeapTrimmer
from ..core.stopping import POLL_SECONDS, Ending, Stop, retry

FINISHED = Ending.finished("the run has finished")
_GONE_SECONDS = 5.0
_FETCH_SECONDS = 300.0
"""Long enough for large weights on a slow link. Closing the client ends the wait."""


class Superseded(Exception):
    """The run has finished, or another has begun."""


class Publication(NamedTuple):
    version: int
    spec: RunSpec
    tensors: dict[str, Any]
    finished: bool

    def seeds(self, ticket: int) -> tuple[int, int]:
        """Returns the environments' and the policy's seed, for a process that joins now."""
        # A restarted server repeats its tickets, but by then the version has moved on.
        updates = self.spec.first_update + self.version - self.spec.first_version
        words = np.random.SeedSequence([self.spec.seed, ticket, updates]).generate_state(2)
        return int(words[0] >> 2), int(words[1] >> 2)


class Watcher:
    def __init__(self, client: Client, decode: Callable[[bytes], dict[str, Any]] | None) -> None:
        """Starts watching. With no `decode`, it fetches only the version and the run spec."""
        self._client = client
        self._fetcher = Fetcher(client.connection.shards, header_only=decode is None)
        self._decode = decode
        self._newest: Publication | None = None
        self._failure: Exception | None = None
        self._awaited = "a learner to start a run"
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

    def has_finished(self, seconds: float) -> bool:
        """Returns whether the newest weights are final, or become so within `seconds`."""
        deadline = Deadline(seconds)
        while not (self._newest and self._newest.finished):
            if not self._arrived.wait(deadline.left()):
                return False
            self._arrived.clear()
        return True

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
            raise DeadlineError.after(seconds, self._awaited)

        return retry(attempt, stop)

    def _watch(self) -> None:
        version = 0
        trimmer = HeapTrimmer()  # each version leaves holes, among the tensors of acting
        while not self._failure:
            try:
                weights = run(self._fetcher.fetch(version, Deadline(_FETCH_SECONDS, 0)))
                version = weights.version
                if not (spec := RunSpec.from_metadata(weights.metadata)):
                    self._awaited = "a learner of the same release as this process"
                    continue
                tensors = self._decode(weights.data) if self._decode else {}
                self._newest = Publication(version, spec, tensors, is_finished(weights.metadata))
            except DeadlineError:
                continue
            except Exception as error:
                self._failure = error
            self._arrived.set()
            trimmer.after_work()
