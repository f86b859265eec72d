"""How a process learns that it should stop, and the guarantee that it then does."""

import logging
import os
import signal
import threading
import time

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
"""The longest that a loop may wait before it looks at its `Stop` again."""


class Stopped(Exception):
    """Unwinds work that was interrupted by a request to stop."""


class Stop:
    """A request to stop, with the first reason given. Takes no lock, so signals may set it."""

    def __init__(self) -> None:
        self.reason = ""
        self.exit_status = 0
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
        signal.signal(signal.SIGINT, lambda *_: self.request("Ctrl-C", 130))
        signal.signal(signal.SIGTERM, lambda *_: self.request("SIGTERM"))
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup must keep working
            signal.signal(signal.SIGHUP, lambda *_: self.request("SIGHUP"))

    def enforce(self, grace_seconds: float) -> None:
        """Ends the process if it is still here `grace_seconds` after the request."""

        def watch() -> None:
            while not self:
                time.sleep(POLL_SECONDS)
            time.sleep(grace_seconds)
            if not self._is_lifted:
                log.error("Still busy %g s after %s: exiting now.", grace_seconds, self.reason)
                os._exit(1)

        threading.Thread(target=watch, name="stop-deadline", daemon=True).start()

    def lift_deadline(self) -> None:
        """For a last wait that has a deadline of its own."""
        self._is_lifted = True
