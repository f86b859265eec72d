"""Tells a process that it should stop, and guarantees that it then does.

After a request to stop, a process has a few seconds. It gets longer only while it is saving
something and that save makes progress. A second signal takes that extra time away.
"""

import contextlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Literal, TypeVar

from .errors import DeadlineError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
"""A loop may wait at most this long before it checks its `Stop` again."""
STALLED_SECONDS = 60.0
"""After a request to stop, a save that makes no progress for this long is given up."""
_HURRIED_SECONDS = 2.5
"""A process has this long after a second signal. An ordinary disk needs less."""
_DUPLICATE_SECONDS = 0.5
"""Signals this close together count as one: `timeout` and process supervisors send duplicates."""
_QUIET_SECONDS = 2.0
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

Result = TypeVar("Result")

_FIRST_REPORT_SECONDS = 10.0
_MAX_SILENCE_SECONDS = 600.0


class Stopped(Exception):
    """This exception unwinds work that a request to stop has interrupted."""


Outcome = Literal["finished", "interrupted", "failed"]


class Ending(str):
    """An ending says in words why a run or a process ended. Its `outcome` classifies the reason."""

    outcome: Outcome = "interrupted"

    @classmethod
    def finished(cls, reason: str) -> "Ending":
        """Returns the ending of a run that reached a limit, a target or the end of its data."""
        ending = cls(reason)
        ending.outcome = "finished"
        return ending

    @classmethod
    def failed(cls, error: object) -> "Ending":
        ending = cls(f"failed: {error}")
        ending.outcome = "failed"
        return ending


class _Saves:
    """This class tracks the saves in progress. Like the deadline, they belong to the process."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.last_progress = -math.inf


_saves = _Saves()


def note_progress() -> None:
    """Resets the time that this process has left after a request to stop."""
    _saves.last_progress = time.monotonic()


@contextlib.contextmanager
def saving(what: str) -> Iterator[None]:
    """Makes a request to stop wait for this block, as long as it calls `note_progress`."""
    note_progress()
    _saves.names.append(what)
    try:
        yield
    finally:
        note_progress()
        _saves.names.remove(what)


class Stop:
    """A stop holds the first reason given for stopping. It takes no lock, so signals may set it."""

    def __init__(self) -> None:
        self.reason = Ending()
        self.exit_status = 0
        self.is_finish_requested = False
        """A hook of the caller's sets this to finish the run, which is less abrupt than a stop."""
        self.heeds_second_signal = True
        """A launcher's child clears this, since a scheduler and the launcher may both signal it."""
        self.on_saving: Callable[[str], None] = lambda what: None
        """After a request, this is called several times a second with what is still being saved."""
        self._signalled_at = math.inf
        self._hurried_at = math.inf
        self._is_lifted = False

    def __bool__(self) -> bool:
        return bool(self.reason)

    @property
    def was_signalled(self) -> bool:
        return math.isfinite(self._signalled_at)

    def request(self, reason: str, exit_status: int = 0) -> None:
        if not self.reason:
            self.exit_status = exit_status
            self.reason = reason if isinstance(reason, Ending) else Ending(reason)

    def hurry(self) -> None:
        """Stops waiting for saves, as a second signal does."""
        self._hurried_at = min(self._hurried_at, time.monotonic())

    def is_hurried(self, for_seconds: float = 0) -> bool:
        """Returns whether a second signal came, at least that long ago."""
        return time.monotonic() - self._hurried_at >= for_seconds

    def check(self) -> None:
        if self.reason:
            raise Stopped

    def on_signals(self) -> None:
        """Turns each fatal signal into a request to stop, except in a forked child."""
        # A signal that is ignored, as under nohup, stays ignored.
        others = (n for n in _OTHER_SIGNALS if signal.getsignal(n) != signal.SIG_IGN)
        for number in (signal.SIGINT, signal.SIGTERM, *others):
            signal.signal(number, self._handle_signal)
        os.register_at_fork(after_in_child=self._reset_signals)

    def _handle_signal(self, number: int, _: object) -> None:
        now = time.monotonic()
        self._signalled_at = min(self._signalled_at, now)
        # The kernel repeats SIGXCPU every second, and a closing terminal may add a SIGHUP.
        is_deliberate = number in (signal.SIGINT, signal.SIGTERM)
        if (
            is_deliberate
            and self.heeds_second_signal
            and now - self._signalled_at > _DUPLICATE_SECONDS
        ):
            self.hurry()
        name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        self.request(name, 0 if number in (signal.SIGTERM, signal.SIGHUP) else 128 + number)

    def _reset_signals(self) -> None:
        """Lets a forked child, such as an environment's helper, end as any process does."""
        for number in (signal.SIGINT, signal.SIGTERM, *_OTHER_SIGNALS):
            if signal.getsignal(number) == self._handle_signal:
                signal.signal(number, signal.SIG_DFL)

    def enforce(self, grace_seconds: float) -> None:
        """Ends the process `grace_seconds` after the request, or after its last save."""

        def watch() -> None:
            while not self:
                time.sleep(POLL_SECONDS)
            message = self._wait_until_overdue(grace_seconds)
            if not self._is_lifted:
                log.error("%s", message)
                time.sleep(POLL_SECONDS)  # lets the output thread write the message
                os._exit(self.exit_status or 1)

        threading.Thread(target=watch, name="stop-deadline", daemon=True).start()

    def _wait_until_overdue(self, grace_seconds: float) -> str:
        """Waits until the process must exit, and returns a message that says what it gives up."""
        requested_at = time.monotonic()
        announced = {""}
        while True:
            time.sleep(min(grace_seconds, POLL_SECONDS))
            what = next(iter(_saves.names[:]), "")
            idle_seconds = time.monotonic() - max(requested_at, _saves.last_progress)
            if self.is_hurried(_HURRIED_SECONDS):
                without = f", without {what}" if what else ""
                return f"Exiting on a second signal{without}."
            if not what and idle_seconds >= grace_seconds:
                return f"Still busy {grace_seconds:g} s after {self.reason}: exiting now."
            if idle_seconds >= STALLED_SECONDS:
                return f"Exiting without {what}, which made no progress for {STALLED_SECONDS:g} s."
            if what:
                self.on_saving(what)
            if what not in announced and time.monotonic() - requested_at > _QUIET_SECONDS:
                announced.add(what)
                log.info("Waiting for %s. A second Ctrl-C or SIGTERM gives it up.", what)

    def lift_deadline(self) -> None:
        """Cancels the deadline, for a last wait that has one of its own."""
        self._is_lifted = True


@contextlib.contextmanager
def keeping_handlers(*others: signal.Signals) -> Iterator[None]:
    """Restores the stop signals' handlers after the user's code, even if C code changed them."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *others)
    before = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                if handler is not None:
                    signal.signal(number, handler)


def retry(
    attempt: Callable[[float], Result],
    stop: Stop,
    seconds: float = POLL_SECONDS,
    report_after: float = _FIRST_REPORT_SECONDS,
) -> Result:
    """Calls `attempt` with a timeout of `seconds` until it does not time out."""
    started = time.monotonic()
    while True:
        stop.check()
        try:
            return attempt(seconds)
        except DeadlineError as error:
            if (waited := time.monotonic() - started) >= report_after:
                log.info("Waited %.0f s for %s.", waited, error.awaited)
                report_after += min(2 * report_after, _MAX_SILENCE_SECONDS)
