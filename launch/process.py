"""Gives every command's process a stop request, a log, and output that never blocks it."""

import contextlib
import datetime
import functools
import io
import json
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TextIO

from ..core.child import Parent
from ..core.credentials import mask
from ..core.errors import ConfigError, describe, is_crash, place_of
from ..core.stopping import POLL_SECONDS, Stop
from ..core.vitals import Vitals

_MAX_WAITING_BYTES = 1_000_000

_MAX_MESSAGE_LENGTH = 50_000
READINGS_VARIABLE = "HEADRACE_LAUNCHER_READINGS"
ASSIGNMENTS_VARIABLE = "HEADRACE_LAUNCHER_ASSIGNMENTS"
_READINGS_SECONDS = 1.0
END = "end"
"""A parent sends this to make the command's run finish."""
HURRY = "hurry"
"""A parent sends this to make the command give up slow saves."""
_MAX_COUNTED_WARNINGS = 1024


def open_closed_streams() -> None:
    """Opens /dev/null in place of a closed stdin, stdout or stderr.

    Otherwise the next file or socket would get that stream's descriptor, and so its output.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        name, mode = (("stdin", "r"), ("stdout", "w"), ("stderr", "w"))[descriptor]
        setattr(sys, name, os.fdopen(descriptor, mode, closefd=False))
    os.close(descriptor)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a path may not be UTF-8


class BackgroundOutput:
    """This class writes stdout and stderr from a thread, and drops output if too much waits."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._waiting_bytes = 0
        self._dropped_bytes = 0
        self._owner_pid = os.getpid()
        sys.stdout = self._wrap(sys.stdout)
        sys.stderr = self._wrap(sys.stderr)
        threading.Thread(target=self._write_all, name="output", daemon=True).start()

    def _wrap(self, stream: TextIO) -> TextIO:
        stream.flush()
        raw = _ForwardingFile(stream.fileno(), self._put)
        return io.TextIOWrapper(raw, stream.encoding, stream.errors, line_buffering=True)

    def _put(self, descriptor: int, data: bytes) -> None:
        if os.getpid() != self._owner_pid:  # a forked child has no such thread
            _write(descriptor, data)
            return
        with self._lock:
            if self._waiting_bytes > _MAX_WAITING_BYTES:
                self._dropped_bytes += len(data)
                return
            self._waiting_bytes += len(data)
        self._waiting.put((descriptor, data))

    def _write_all(self) -> None:
        while True:
            descriptor, data = self._waiting.get()
            _write(descriptor, data)
            if self._dropped_bytes and self._waiting.empty():
                with self._lock:
                    dropped, self._dropped_bytes = self._dropped_bytes, 0
                _write(2, f"{dropped:,} bytes of output were dropped unread.\n".encode())
            with self._lock:
                self._waiting_bytes -= len(data)

    def drain(self, is_hurried: Callable[[], bool], least_seconds: float = 0.5) -> None:
        """Waits until the output has been read, or only briefly if the process was told to end."""
        end = time.monotonic() + least_seconds
        while self._waiting_bytes and not (is_hurried() and time.monotonic() > end):
            time.sleep(0.005)


class _ForwardingFile(io.FileIO):
    def __init__(self, descriptor: int, put: Callable[[int, bytes], None]) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._put = put

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._put(self.fileno(), bytes(data))
        return len(data)


def _write(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # the reader has gone
        while data:
            data = data[os.write(descriptor, data) :]


class Log(logging.Handler):
    """This handler writes a process's log, and limits repeated messages.

    A warning is shown the 1st, 10th, 100th... time. Warnings with the same `kind` count as one.

    A record with a `once` key may come from several children, and the launcher shows it only once.
    """

    def __init__(self, parent: Parent | None) -> None:
        super().__init__()
        self.json_role = ""
        """Lines are written as JSON, with this role, unless it is empty."""
        self._parent = parent
        self._counts: Counter[str] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        count = 1
        if record.levelno == logging.WARNING:
            if len(self._counts) > _MAX_COUNTED_WARNINGS:
                self._counts.clear()
            key = getattr(record, "kind", text)
            self._counts[key] += 1
            count = self._counts[key]
            if str(count).rstrip("0") != "1":  # the count is not a power of ten
                return
        if self._parent and (once := getattr(record, "once", None)):
            self._parent.send(("once", (once, text[-_MAX_MESSAGE_LENGTH:])))
        else:
            self.write(record.levelname.lower(), text, count)

    def write(self, level: str, text: str, count: int = 1) -> None:
        text = mask(text)
        if self.json_role:
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
            line = {"time": now, "level": level, "role": self.json_role, "message": text}
            text = json.dumps(line | {"count": count})
        elif count > 1:
            text += f" ({count:,} times so far)"
        with contextlib.suppress(OSError):  # stderr is looked up anew: a live display replaces it
            print(text, file=sys.stderr, flush=True)


class Failure(NamedTuple):
    """A command sends this to its parent to describe the error that ended it."""

    message: str
    status: int
    crashed_at: str
    """An unexpected exception was raised at this place. It is empty for an expected error."""


class Process:
    """This class holds the running command's services, and its connection to a parent, if any."""

    def __init__(self) -> None:
        self.stop = Stop()
        self.stop.on_signals()
        open_closed_streams()
        self._output: BackgroundOutput | None = None
        self.vitals = Vitals()
        self._orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.parent = Parent.find()
        if self.parent:
            self._attach_to(self.parent)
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

    def _attach_to(self, parent: Parent) -> None:
        self.stop.heeds_second_signal = False
        self.stop.on_saving = functools.partial(self.tell_parent, "saving")
        parent.start_heartbeat(is_alive=lambda: self.vitals.is_alive)
        threading.Thread(
            target=self._serve_parent, args=(parent,), name="parent", daemon=True
        ).start()
        if os.environ.pop(READINGS_VARIABLE, None):
            threading.Thread(target=self._send_readings, name="readings", daemon=True).start()

    def _serve_parent(self, parent: Parent) -> None:
        """Handles the parent's requests, and stops this process once the parent is gone."""
        for request in iter(parent.receive, None):
            if request == HURRY:
                self.stop.hurry()
            elif request == END:
                self.stop.is_finish_requested = True
            else:
                self._orders.put(request)
        self.stop.heeds_second_signal = True
        # Our output went to the parent, and writing to it would now fail.
        devnull = os.open(os.devnull, os.O_WRONLY)
        os.dup2(devnull, 1)
        os.dup2(devnull, 2)
        os.killpg(0, signal.SIGCONT)
        self.stop.request("the launcher was killed")

    def next_order(self) -> Any:
        """Waits for the parent's next message, other than `END` and `HURRY`."""
        while True:
            self.stop.check()
            with contextlib.suppress(queue.Empty):
                return self._orders.get(timeout=POLL_SECONDS)

    def _send_readings(self) -> None:
        while True:
            self.tell_parent("readings", list(self.vitals.since_start()))
            time.sleep(_READINGS_SECONDS)

    def tell_parent(self, kind: str, value: Any) -> None:
        """Sends an event to the launcher, sweep or Python call that started us, if one did."""
        if self.parent:
            self.parent.send((kind, value))

    def use_background_output(self) -> None:
        """Moves output to a thread, for a long-running command.

        A child needs no such thread, because its parent always reads its output.
        """
        if not self.parent:
            self._output = BackgroundOutput()

    def flush(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):  # the user's code may have closed it
                stream.flush()
        if self._output:
            self.stop.lift_deadline()
            self._output.drain(is_hurried=lambda: self.stop.was_signalled)

    def begin_role(
        self, role: str, log_format: str, metrics: str | None, port_offset: int = 0
    ) -> None:
        """Sets up a long-running role's output and log, and serves `metrics` if that is given."""
        if log_format not in ("text", "json"):
            raise ConfigError(f"--log-format takes text or json, not {log_format!r}.")
        self.use_background_output()
        self.log.json_role = role if log_format == "json" else ""
        if metrics:
            from .endpoint import serve_vitals

            serve_vitals(metrics, port_offset, self.vitals)

    def say(self, text: str) -> None:
        """Prints the text, or logs it if the log is JSON."""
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
            crashed_at = place_of(error) if is_crash(error) else ""
            self.tell_parent("failed", Failure(message[-_MAX_MESSAGE_LENGTH:], status, crashed_at))
        else:
            self.log.write("error", f"Error: {message}")
        return status


def private_assignments() -> list[str]:
    """Returns the `--set` values that a sweep or a Python call has given this process."""
    return list(json.loads(os.environ.pop(ASSIGNMENTS_VARIABLE, "[]")))
