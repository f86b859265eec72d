"""Handles environments that raise or hang: limits their calls, reports them, and gives up."""

import collections
import contextlib
import ctypes
import faulthandler
import functools
import itertools
import logging
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, Self

from ..core.errors import ConfigError, HeadraceError, place_of
from ..core.spaces import SECONDS_TO_BUILD
from ..core.stopping import Stopped
from . import sentry

log = logging.getLogger(__name__)

FAIR_STEPS = 100
"""An environment that lasts this many steps gives useful data, even if it then fails."""
_MAX_STRIKES = 5

_interrupting: weakref.WeakSet["Watchdog"] = weakref.WeakSet()


class MismatchError(HeadraceError):
    """An environment's output does not match its spaces. Rebuilding it would only hide that."""


class OldGymError(ConfigError):
    """An environment has the interface of the old Gym. Rebuilding it would not help."""

    @classmethod
    def of(cls, env_id: str, problem: str) -> Self:
        return cls(
            f"{env_id} is written for the old Gym: {problem}. Port it to Gymnasium, or wrap it "
            "in Shimmy's GymV21CompatibilityV0."
        )


class Hung(BaseException):
    """This exception interrupts a hung call. An environment's `except Exception` misses it."""


FAILURES = (Exception, Hung, SystemExit)
"""A call into an environment may raise any of these."""


def raise_unless_failure(error: BaseException, owner: int) -> None:
    """Re-raises an error that a rebuild cannot fix. `owner` is the process that built the copy."""
    if os.getpid() != owner:  # a child that the environment forked is exiting
        is_clean = isinstance(error, SystemExit) and not error.code
        os._exit(0 if is_clean else 1)
    if isinstance(error, Stopped | OldGymError):
        raise error


class Failure(NamedTuple):
    place: str
    """The place names the error's type and line, so every process gives a fault the same one."""
    summary: str
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        summary = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")
        return cls(place_of(error), summary, "".join(traceback.format_exception(error)))


Report = Callable[[Failure], None]


class FailureLog:
    """This log warns of each distinct failure once, and shows repeats only at debug level."""

    def __init__(self, env_id: str) -> None:
        self._env_id = env_id
        self._seen: set[str] = set()

    def __call__(self, failure: Failure) -> None:
        if failure.place in self._seen:
            log.debug("%s failed again: %s.", self._env_id, failure.summary)
            return
        self._seen.add(failure.place)
        log.warning(
            "%s failed and is being rebuilt. Repeats of this are not shown.\n%s",
            self._env_id,
            failure.traceback.rstrip() or failure.summary,
            extra={"once": f"{self._env_id}: {failure.place}"},
        )


class FailureCounter:
    """Strikes count failures in a row. Any progress clears them all, so bad luck ends no run."""

    def __init__(self, env_id: str, report: Report) -> None:
        self._env_id = env_id
        self._report = report
        self._counts = collections.Counter[Hashable]()

    def clear(self) -> None:
        self._counts.clear()

    def add_error(self, culprit: Hashable, error: BaseException) -> None:
        if isinstance(error, ConfigError):  # on a rebuild, its cause is what matters
            error = error.__cause__ or error
        # Hangs are counted together, or it would take five time-outs for every environment.
        self.add(Hung if isinstance(error, Hung) else culprit, Failure.of(error))

    def add(self, culprit: Hashable, failure: Failure) -> None:
        self._report(failure)
        self._counts[culprit] += 1
        if self._counts[culprit] >= _MAX_STRIKES:
            raise HeadraceError(
                f"{self._env_id} always fails: {_MAX_STRIKES} times in a row, it could not be "
                f"rebuilt, finish an episode or last {FAIR_STEPS} steps. {failure.summary}."
            ) from None


@contextlib.contextmanager
def explaining(attempt: str) -> Iterator[None]:
    """Turns any error that the user's settings cause in a library into a one-line ConfigError."""
    try:
        yield
    except (ConfigError, Stopped):
        raise
    except Exception as error:
        failure = Failure.of(error)
        reason = failure.summary.partition(" was raised from")[0].partition(": ")[2]
        raise ConfigError(f"{attempt} failed with {failure.place}: {reason}.") from error


class Watchdog:
    """A watchdog raises `Hung` in a `with` block that takes too long, or else ends the process.

    When the other end of the socket `lifeline` closes, it kills this process's whole group. That
    works even while native code hangs holding the GIL.
    """

    def __init__(self, seconds: float, lifeline: int = -1) -> None:
        self.tick = min(seconds / 4, 0.5)
        self._seconds = seconds
        self._calls = itertools.count(1)
        self._thread = 0
        _install_exit_handlers()
        if threading.current_thread() is threading.main_thread():
            _interrupting.add(self)
            signal.signal(sentry.INTERRUPT, _interrupt)
        with tempfile.TemporaryFile() as file:
            file.truncate(sentry.SHARED_BYTES)
            self._shared = memoryview(mmap.mmap(file.fileno(), sentry.SHARED_BYTES)).cast("q")
            arguments = (os.getpid(), file.fileno(), self.tick, lifeline)
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", sentry.__file__, *map(str, arguments)],
                stdin=subprocess.PIPE,
                pass_fds=[file.fileno(), lifeline] if lifeline >= 0 else [file.fileno()],
            )
        self._set_limit(seconds)
        self.close = weakref.finalize(self, _kill_sentry, process)

    def __enter__(self) -> None:
        self._thread = threading.get_ident()
        self._shared[sentry.CALL] = next(self._calls)

    def __exit__(self, *_: object) -> None:
        self._shared[sentry.CALL] = 0

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        self._set_limit(max(self._seconds, SECONDS_TO_BUILD))
        try:
            with self:
                yield
        finally:
            self._set_limit(self._seconds)

    @contextlib.contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Ends the process if the block hangs, for code that could not go on after `Hung`."""
        with self:
            self._thread = 0
            yield

    def _set_limit(self, seconds: float) -> None:
        self._shared[sentry.LIMIT_MS] = int(min(seconds * 1000, 2**62))

    def raise_if_overdue(self) -> None:
        call, limit_ms, overdue = self._shared
        if call and call == overdue and self._thread == threading.get_ident():
            raise Hung(f"no answer in {limit_ms / 1000:g} s (env.timeout_seconds)")


def _interrupt(*_: object) -> None:
    for watchdog in list(_interrupting):
        watchdog.raise_if_overdue()


@functools.cache
def _install_exit_handlers() -> None:
    """Installs the signal handlers that end a process which hangs in C.

    Both handlers are in C. A signal's default action would spare a container's first process.
    """
    libc = ctypes.CDLL(None)
    libc.signal(sentry.END, libc["_exit"])
    faulthandler.register(sentry.END, file=2, chain=True)


def _kill_sentry(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()
