"""What every command's process has: a stop request, a log, and one way to report a failure."""

import contextlib
import logging
import os
import sys

from ..core.errors import ConfigError, describe, is_crash
from ..core.stopping import Stop
from ..core.vitals import Vitals
from .logs import LONGEST_TEXT, Log
from .output import BackgroundOutput, open_closed_streams
from .parent_watch import find_parent


class Process:
    def __init__(self) -> None:
        self.stop = Stop()
        self.stop.on_signals()
        open_closed_streams()
        self._output: BackgroundOutput | None = None
        self.vitals = Vitals()
        self.parent = find_parent(self.stop, self.vitals)
        self.log = Log(self.parent)
        # These are read when the libraries load. Idle OpenMP threads would spin on cores that
        # another of our processes needs, and NumPy does no linear algebra here.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame only ever draws for a video
        log = logging.getLogger("headrace")
        log.addHandler(self.log)
        log.setLevel(logging.INFO)
        log.propagate = False

    def never_wait_for_output(self) -> None:
        """For the commands that run for long. A launcher always reads its children's."""
        if not self.parent:
            self._output = BackgroundOutput()

    def flush(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):  # the user's code may have closed it
                stream.flush()
        if self._output:
            self.stop.lift_deadline()
            self._output.drain(is_hurried=lambda: self.stop.was_signalled)

    def show_as(
        self, role: str, log_format: str, metrics: str | None, port_offset: int = 0
    ) -> None:
        if log_format not in ("text", "json"):
            raise ConfigError(f"--log-format takes text or json, not {log_format!r}.")
        self.never_wait_for_output()
        self.log.json_role = role if log_format == "json" else ""
        if metrics:
            from .endpoint import serve_vitals

            serve_vitals(metrics, port_offset, self.vitals)

    def say(self, text: str) -> None:
        """Plain output, or a line of the log if that is JSON."""
        if self.log.json_role:
            self.log.write("info", text)
        else:
            with contextlib.suppress(OSError):
                print(text, flush=True)

    def fail(self, error: Exception) -> int:
        """Reports the error, and returns the exit status."""
        status = 2 if isinstance(error, ConfigError) else 1
        message = describe(error)
        if self.parent:
            failure = {"message": message[-LONGEST_TEXT:], "status": status}
            self.parent.send("failed", failure | {"is_crash": is_crash(error)})
        else:
            self.log.write("error", f"Error: {message}")
        return status
