"""Standard streams that cannot hold up a run: closed ones, and ones that nobody reads."""

import contextlib
import io
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import TextIO

_MOST_WAITING_BYTES = 1_000_000


def open_closed_streams() -> None:
    """Otherwise the next file or socket would get a stream's number, and its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        name, mode = (("stdin", "r"), ("stdout", "w"), ("stderr", "w"))[descriptor]
        setattr(sys, name, os.fdopen(descriptor, mode, closefd=False))
    os.close(descriptor)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a path may not be UTF-8


class BackgroundOutput:
    """Takes over stdout and stderr. A thread writes them, and drops what has no room."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._waiting_bytes = 0
        self._dropped_bytes = 0
        self._owner = os.getpid()
        sys.stdout = self._wrap(sys.stdout)
        sys.stderr = self._wrap(sys.stderr)
        threading.Thread(target=self._write_all, name="output", daemon=True).start()

    def _wrap(self, stream: TextIO) -> TextIO:
        stream.flush()
        raw = _Raw(stream.fileno(), self._put)
        return io.TextIOWrapper(raw, stream.encoding, stream.errors, line_buffering=True)

    def _put(self, descriptor: int, data: bytes) -> None:
        if os.getpid() != self._owner:  # a forked child has no such thread
            _write(descriptor, data)
            return
        with self._lock:
            if self._waiting_bytes > _MOST_WAITING_BYTES:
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
        """Waits for the reader, as any program does, unless the process was told to end."""
        end = time.monotonic() + least_seconds
        while self._waiting_bytes and not (is_hurried() and time.monotonic() > end):
            time.sleep(0.005)


class _Raw(io.FileIO):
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
