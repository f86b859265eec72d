"""Compresses and sends one unroll while the next is being stepped."""

import concurrent.futures

from ..client import Writer
from ..core.patience import patiently
from ..core.stopping import POLL_SECONDS, Stop
from .unroll import Unroll

# Waiting for a slow learner is an actor's normal state, and one update can take minutes.
_REPORT_AFTER_SECONDS = 300.0


class Sender:
    def __init__(self, writer: Writer, stop: Stop) -> None:
        self._writer, self._stop = writer, stop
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
        return bool(self._sending and not self._sending.done() and self._writer.stats().waiting_for)

    def send(self, unroll: Unroll) -> None:
        self._sending = self._thread.submit(self._send, unroll)

    def _send(self, unroll: Unroll) -> None:
        version = int(unroll.fields["policy_version"][0, 0])
        for trajectory in unroll.trajectories():
            patiently(
                lambda seconds, trajectory=trajectory: self._writer.put(  # type: ignore[misc]
                    trajectory, policy_version=version, steps=unroll.length, timeout=seconds
                ),
                self._stop,
                report_after=_REPORT_AFTER_SECONDS,
            )
        patiently(
            lambda seconds: self._writer.flush(timeout=seconds),
            self._stop,
            report_after=_REPORT_AFTER_SECONDS,
        )

    def close(self) -> None:
        """Gives up what the table has no room for. Closing the writer ends the thread."""
        try:
            self._writer.close(timeout=POLL_SECONDS)
        except TimeoutError:
            pass
        finally:
            self._thread.shutdown()
