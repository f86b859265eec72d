"""What every command's process has: a stop request, a log, and one way to report a failure."""

import logging
import os
import sys

from ..core.errors import ConfigError, describe, is_crash
from ..core.stopping import Stop
from .tether import Tether, find_tether

_LONGEST_TEXT = 50_000


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up each time, since a live display replaces it."""

    def __init__(self, tether: Tether | None) -> None:
        super().__init__()
        self._tether = tether

    def emit(self, record: logging.LogRecord) -> None:
        """A record with a `once` key is one that several children may have, word for word."""
        if self._tether and (key := getattr(record, "once", None)):
            self._tether.send("once", {"key": key, "text": self.format(record)[-_LONGEST_TEXT:]})
        else:
            _print_error(self.format(record))


def _print_error(text: str) -> None:
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:
        return


class Process:
    def __init__(self) -> None:
        self.stop = Stop()
        self.stop.on_signals()
        self.tether = find_tether(self.stop)
        # These are read when the libraries load. Idle OpenMP threads would spin on cores that
        # another of our processes needs, and NumPy does no linear algebra here.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame only ever draws for a video
        log = logging.getLogger("headrace")
        log.addHandler(_StderrHandler(self.tether))
        log.setLevel(logging.INFO)
        log.propagate = False

    def fail(self, error: Exception) -> int:
        """Reports the error, and returns the exit status."""
        status = 2 if isinstance(error, ConfigError) else 1
        message = describe(error)
        if self.tether:
            failure = {"message": message[-_LONGEST_TEXT:], "status": status}
            self.tether.send("failed", failure | {"is_crash": is_crash(error)})
        else:
            _print_error(f"Error: {message}")
        return status
