"""What every command's process has: a stop request, a log, and one way to report a failure."""

import logging
import os
import sys
import traceback

from ..core.errors import ConfigError, HeadraceError
from ..core.stopping import Stop
from .tether import find_tether


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up each time, since a live display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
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
        log = logging.getLogger("headrace")
        log.addHandler(_StderrHandler())
        log.setLevel(logging.INFO)
        log.propagate = False

    def fail(self, error: Exception) -> int:
        """Reports the error, and returns the exit status."""
        status = 2 if isinstance(error, ConfigError) else 1
        message = str(error)
        if not isinstance(error, HeadraceError | OSError):  # a bug, ours or an environment's
            message = "\n" + "".join(traceback.format_exception(error)).rstrip()
        if self.tether:
            self.tether.send("failed", {"message": message[-100_000:], "status": status})
        else:
            _print_error(f"Error: {message}")
        return status
