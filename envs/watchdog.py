"""Puts a time limit on calls into an environment, for the cost of two writes to memory."""

import contextlib
import ctypes
import faulthandler
import functools
import itertools
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator

from . import sentry
from .failures import Hung

_LEAST_SECONDS_TO_BUILD = 300.0  # a simulator with quick steps may still be slow to start

_interrupting: weakref.WeakSet["Watchdog"] = weakref.WeakSet()


class Watchdog:
    """A `with` block that outlasts the limit gets `Hung`, or failing that ends the process.

    With `ends_group`, this process's group is killed as soon as its standard input closes.
    """

    def __init__(self, seconds: float, interrupts: bool = True, ends_group: bool = False) -> None:
        self.tick = min(seconds / 4, 0.5)
        self._seconds = seconds
        self._calls = itertools.count(1)
        self._thread = 0
        _prepare_to_end()
        if interrupts and threading.current_thread() is threading.main_thread():
            _interrupting.add(self)
            signal.signal(sentry.INTERRUPT, _interrupt)
        with tempfile.TemporaryFile() as file:
            file.truncate(sentry.SHARED_BYTES)
            self._shared = memoryview(mmap.mmap(file.fileno(), sentry.SHARED_BYTES)).cast("q")
            arguments = (os.getpid(), file.fileno(), self.tick, ends_group)
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", sentry.__file__, *map(str, arguments)],
                stdin=None if ends_group else subprocess.PIPE,
                pass_fds=[file.fileno()],
            )
        self._allow(seconds)
        self.close = weakref.finalize(self, _dismiss, process)

    def __enter__(self) -> None:
        self._thread = threading.get_ident()
        self._shared[sentry.CALL] = next(self._calls)

    def __exit__(self, *_: object) -> None:
        self._shared[sentry.CALL] = 0

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        self._allow(max(self._seconds, _LEAST_SECONDS_TO_BUILD))
        try:
            with self:
                yield
        finally:
            self._allow(self._seconds)

    def _allow(self, seconds: float) -> None:
        self._shared[sentry.LIMIT_MS] = int(min(seconds * 1000, 2**62))

    def raise_if_overdue(self) -> None:
        call, limit_ms, overdue = self._shared
        if call and call == overdue and self._thread == threading.get_ident():
            raise Hung(f"no answer in {limit_ms / 1000:g} s (env.timeout_seconds)")


def _interrupt(*_: object) -> None:
    for watchdog in list(_interrupting):
        watchdog.raise_if_overdue()


@functools.cache
def _prepare_to_end() -> None:
    """Installs the signal handlers that end a process which hangs in C.

    Both handlers are in C. A signal's default action would spare a container's first process.
    """
    libc = ctypes.CDLL(None)
    libc.signal(sentry.END, libc["_exit"])
    faulthandler.register(sentry.END, file=2, chain=True)


def _dismiss(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()
