"""How a process learns that it should stop, and the guarantee that it then does."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
"""The longest that a loop may wait before it looks at its `Stop` again."""
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


class Stopped(Exception):
    """Unwinds work that was interrupted by a request to stop."""


class Stop:
    """A request to stop, with the first reason given. Takes no lock, so signals may set it."""

    def __init__(self) -> None:
        self.reason = ""
        self.exit_status = 0
        self.was_signalled = False
        self.is_end_wished = False
        """A hook of the caller's wants the run to finish, which is less abrupt than a stop."""
        self._is_lifted = False

    def __bool__(self) -> bool:
        return bool(self.reason)

    def request(self, reason: str, exit_status: int = 0) -> None:
        if not self.reason:
            self.exit_status = exit_status
            self.reason = reason

    def check(self) -> None:
        if self.reason:
            raise Stopped

    def on_signals(self) -> None:
        """Makes each signal that would end the process a request, but not in a forked child."""
        others = (n for n in _OTHER_SIGNALS if signal.getsignal(n) != signal.SIG_IGN)  # as by nohup
        for number in (signal.SIGINT, signal.SIGTERM, *others):
            signal.signal(number, self._hear)
        os.register_at_fork(after_in_child=self._give_back_signals)

    def _hear(self, number: int, _: object) -> None:
        self.was_signalled = True
        name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        self.request(name, 0 if number in (signal.SIGTERM, signal.SIGHUP) else 128 + number)

    def _give_back_signals(self) -> None:
        """Lets a forked child, such as an environment's helper, end as any process does."""
        for number in (signal.SIGINT, signal.SIGTERM, *_OTHER_SIGNALS):
            if signal.getsignal(number) == self._hear:
                signal.signal(number, signal.SIG_DFL)

    def enforce(self, grace_seconds: float) -> None:
        """Ends the process if it is still here `grace_seconds` after the request."""

        def watch() -> None:
            while not self:
                time.sleep(POLL_SECONDS)
            time.sleep(grace_seconds)
            if not self._is_lifted:
                log.error("Still busy %g s after %s: exiting now.", grace_seconds, self.reason)
                time.sleep(POLL_SECONDS)  # for the thread that writes the output
                os._exit(self.exit_status or 1)

        threading.Thread(target=watch, name="stop-deadline", daemon=True).start()

    def lift_deadline(self) -> None:
        """For a last wait that has a deadline of its own."""
        self._is_lifted = True


@contextlib.contextmanager
def keeping_handlers(*others: signal.Signals) -> Iterator[None]:
    """Undoes what the user's code does to the signals that stop a run, also from C."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *others)
    before = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                if handler is not None:
                    signal.signal(number, handler)
