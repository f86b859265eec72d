"""The policies of a run with central inference, which the inference role runs for this actor."""

import contextlib
import threading
import time
from dataclasses import dataclass
from typing import Any

from ..agents.config import Extra
from ..agents.inference import CURRENT, ActingSettings, Answer, Inference
from ..client import DeadlineError
from ..client.inference import InferenceClient, Reply, Target
from ..core.codec import Array
from ..core.stopping import POLL_SECONDS, Stop, retry
from ..envs.rows import Arrays
from .watcher import Superseded, Watcher

_RETRY_SECONDS = 0.05


class RemotePolicies:
    """Calls the inference role, and waits while it is away, until the run ends or we stop."""

    def __init__(self, client: InferenceClient, run: int, watcher: Watcher, stop: Stop) -> None:
        self.offered = 0
        self._client = client
        self._run = run
        self._watcher = watcher
        self._stop = stop
        self._closed = threading.Event()
        self._guard = threading.Thread(target=self._end_calls, name="inference", daemon=True)
        self._guard.start()

    def get(self, policy: str, member: int = CURRENT) -> Inference:
        return _RemoteInference(
            self, Target(self._run, policy, None if member == CURRENT else member)
        )

    def load(self, tensors: dict[str, Any], version: int) -> None:
        """Does nothing, since the role follows the weights itself."""

    def call(self, method: Any, *arguments: Any) -> Reply:
        """Calls a method of `InferenceClient` until the role answers."""

        def attempt(_: float) -> Reply:
            try:
                reply: Reply = method(self._client, *arguments)
            except DeadlineError:
                if self._is_over():
                    raise Superseded from None
                time.sleep(_RETRY_SECONDS)
                raise
            self.offered = reply.offered
            return reply

        return retry(attempt, self._stop)

    def close(self) -> None:
        self._closed.set()
        self._guard.join()

    def _is_over(self) -> bool:
        newest = self._watcher.newest()
        is_other = newest and (newest.finished or newest.spec.first_version != self._run)
        return bool(is_other) or self._closed.is_set()

    def _end_calls(self) -> None:
        """Closes the connection when the actor should leave, so that a frozen role lets it."""
        with contextlib.suppress(Exception):  # the watcher's failure, which the actor raises too
            while not self._stop and not self._is_over():
                self._closed.wait(POLL_SECONDS)
        self._client.close()


@dataclass
class _RemoteInference:
    policies: RemotePolicies
    target: Target

    def acting_settings(self, copies: int, ticket: int) -> ActingSettings:
        reply = self.policies.call(InferenceClient.acting_settings, self.target, copies, ticket)
        extras = {name: Extra(e.dtype.name, e.shape[1:]) for name, e in reply.records.items()}
        return ActingSettings(reply.outputs, range(*reply.reported), extras)

    def act(self, observations: Arrays, state: Array | None, greedy: bool) -> Answer:
        reply = self.policies.call(InferenceClient.act, self.target, observations, state, greedy)
        return Answer(reply.outputs, reply.records, reply.state, reply.version)

    def priorities(self, trajectories: Arrays) -> Array | None:
        reply = self.policies.call(InferenceClient.prioritize, self.target, trajectories)
        return reply.outputs.get("priority")
