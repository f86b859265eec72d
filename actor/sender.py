"""Encodes and sends one unroll while the next is being stepped."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable

import numpy as np

from ..agents.config import REPORTS
from ..agents.spec import RunSpec
from ..client import Client, DeadlineError, Writer
from ..core.stopping import POLL_SECONDS, Stop, retry
from ..envs.vector import Arrays
from .unroll import Unroll

# Waiting for a slow learner is an actor's normal state, and one update can take minutes.
REPORT_AFTER_SECONDS = 300.0

Finished = Unroll | list[tuple[str, Arrays]]
"""An unroll, or from a game, trajectories with the names of their policies."""


class Sender:
    def __init__(self, client: Client, spec: RunSpec, reported: range, stop: Stop) -> None:
        """`reported` are the environments whose returns count, where those travel apart."""
        self._spec = spec
        self._reported = reported
        self._stop = stop
        self._writers = {name: client.writer(spec.table_of(name)) for name in spec.policies}
        self._reports = client.writer(REPORTS) if spec.plan.is_replayed else None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "sender")
        self._sending: concurrent.futures.Future[None] | None = None

    def is_idle(self, seconds: float = POLL_SECONDS) -> bool:
        """Whether the last unroll was accepted within `seconds`. Raises if it was refused."""
        if self._sending and concurrent.futures.wait([self._sending], seconds).done:
            self._sending.result()
            self._sending = None
        return self._sending is None

    def is_held_back(self) -> bool:
        """Whether the last unroll waits for room in the table, or for a server."""
        is_sending = self._sending and not self._sending.done()
        return bool(is_sending and any(w.stats().waiting_for for w in self._writers.values()))

    def send(self, finished: Finished) -> None:
        send = self._send_unroll if isinstance(finished, Unroll) else self._send_by_policy
        self._sending = self._thread.submit(send, finished)  # type: ignore[arg-type]

    def _send_unroll(self, unroll: Unroll) -> None:
        for trajectory, priority in zip(unroll.trajectories(), unroll.priorities, strict=True):
            self._put("", trajectory, float(priority))
        self._retry(self._flush)
        if self._reports:
            self._retry(functools.partial(self._reports.put, self._report(unroll), steps=1))

    def _send_by_policy(self, trajectories: list[tuple[str, Arrays]]) -> None:
        for policy, trajectory in trajectories:
            self._put(policy, trajectory)
        self._retry(self._flush)

    def _put(self, policy: str, trajectory: Arrays, priority: float = 1.0) -> None:
        versions = trajectory["policy_version"]
        about = {"policy_version": int(versions.min()), "steps": len(versions)}
        put = self._writers[policy].put
        self._retry(functools.partial(put, trajectory, priority=priority, **about))

    def _flush(self, timeout: float) -> None:
        """What a broken shard may have accepted is not waited for: the learner needs more."""
        for writer in self._writers.values():
            try:
                writer.flush(timeout=timeout)
            except DeadlineError:
                if (stats := writer.stats()).pending > stats.in_doubt:
                    raise

    def _report(self, unroll: Unroll) -> Arrays:
        """The figures follow the count: a new field would not match stored snapshots' tables."""
        spec = self._spec
        figures = unroll.packed_figures(self._reported)
        return {
            "run": np.array([spec.first_version]),
            "stage": np.array([spec.stage]),
            "steps": np.concatenate(([unroll.count * unroll.length], figures)),
            "episode_return": unroll.returns(self._reported),
        }

    def _retry(self, call: Callable[..., None]) -> None:
        retry(lambda seconds: call(timeout=seconds), self._stop, report_after=REPORT_AFTER_SECONDS)

    def close(self) -> None:
        """Closes the writers, which ends the thread."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._thread.shutdown)
            for writer in filter(None, (*self._writers.values(), self._reports)):
                stack.callback(abandon, writer)


def abandon(writer: Writer) -> None:
    """Gives up what the table has no room for."""
    with contextlib.suppress(TimeoutError):
        writer.close(timeout=POLL_SECONDS)
