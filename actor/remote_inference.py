"""A policy that the inference role runs for this actor."""

import contextlib
import threading
import time
from collections.abc import Callable

from ..agents.config import Extra
from ..agents.inference import Answer, Arrays, Briefing
from ..client import DeadlineError
from ..client.inference import InferenceClient, Reply
from ..core.codec import Array
from ..core.stopping import POLL_SECONDS, Stop, retry
from .watcher import Superseded, Watcher

_RETRY_SECONDS = 0.05


class RemoteInference:
    """A call waits for as long as the role is away, unless the run ends or the actor stops."""

    def __init__(self, client: InferenceClient, run: int, watcher: Watcher, stop: Stop) -> None:
        self._client = client
        self._run = run
        self._watcher = watcher
        self._stop = stop
        self._closed = threading.Event()
        self._guard = threading.Thread(target=self._end_calls, name="inference", daemon=True)
        self._guard.start()

    def load(self, tensors: object, version: int) -> None:
        """The role follows the weights itself."""

    def brief(self, envs: int, ticket: int) -> Briefing:
        reply = self._retry(lambda: self._client.brief(self._run, envs, ticket))
        extras = {name: Extra(e.dtype.name, e.shape[1:]) for name, e in reply.records.items()}
        return Briefing(reply.outputs, range(*reply.reported), extras)

    def act(self, observations: Arrays, state: Array | None, greedy: bool) -> Answer:
        reply = self._retry(lambda: self._client.act(self._run, observations, state, greedy))
        return Answer(reply.outputs, reply.records, reply.state, reply.version)

    def priorities(self, unroll: Arrays) -> Array | None:
        return self._retry(lambda: self._client.prioritize(self._run, unroll)).outputs.get(
            "priority"
        )

    def _is_over(self) -> bool:
        newest = self._watcher.newest()
        is_other = newest and (newest.finished or newest.spec.first_version != self._run)
        return bool(is_other) or self._closed.is_set()

    def _retry(self, call: Callable[[], Reply]) -> Reply:
        def attempt(_: float) -> Reply:
            try:
                return call()
            except DeadlineError:
                if self._is_over():
                    raise Superseded from None
                time.sleep(_RETRY_SECONDS)
                raise

        return retry(attempt, self._stop)

    def _end_calls(self) -> None:
        """A frozen role must not keep the actor from leaving."""
        with contextlib.suppress(Exception):  # the watcher's failure, which the actor raises too
            while not self._stop and not self._is_over():
                self._closed.wait(POLL_SECONDS)
        self._client.close()

    def close(self) -> None:
        self._closed.set()
        self._guard.join()
