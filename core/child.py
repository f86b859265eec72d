"""The one way in which Headrace starts a process of its own, talks to it, and sees it end.

The parent holds a `Child`, and the child a `Parent`. They exchange pickled messages over a socket
pair that no other process has. A child also sends a sign of life every second, so its parent can
tell a slow one from one that is frozen, and it learns from the closed socket that its parent died.
The first message to a child holds the objects that were given from Python, if it is to have any.
"""

import contextlib
import io
import math
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import psutil

from .objects import Objects, adopt, current_objects
from .stopping import POLL_SECONDS
from .system import wake_when_parent_dies

_VARIABLE = "HEADRACE_PARENT_FD"
_LENGTH = struct.Struct("<Q")
_HEARTBEAT_SECONDS = 1.0
_READ_BYTES = 1 << 20
_LONGEST_LINE = 1 << 20
_LONGEST_TICK_SECONDS = 2.0
"""Any longer gap between two looks at a child counts as this: Ctrl-Z may have paused us both."""


class _SignOfLife(NamedTuple):
    next_deadline: float | None = None


class Patience(NamedTuple):
    """How long a parent bears a child that sends no sign of life."""

    silent_seconds: float = math.inf
    """Native code that holds Python's lock keeps a healthy child silent, so this should be long."""
    stopped_seconds: float = math.inf
    """The limit for a child that a signal has stopped."""


_ENDLESS_PATIENCE = Patience()


def _frame(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class Child:
    """A Python module that runs in a process of its own."""

    def __init__(
        self,
        name: str,
        module: str,
        arguments: Sequence[str] = (),
        environment: Mapping[str, str] = os.environ,
        *,
        patience: Patience = _ENDLESS_PATIENCE,
        captures_output: bool = False,
        shares_group: bool = False,
        objects: Objects | Literal["ours"] | None = "ours",
    ) -> None:
        """Starts the process, which can import whatever we can.

        It gets a session of its own, which Ctrl-C does not reach, and what it starts is killed with
        it. With `shares_group`, it is instead paused and killed together with this process.
        It can resolve the labels of `objects`.
        """
        self.name = name
        self.patience = patience
        self.deadline_seconds = math.inf
        """The time that is left for its present work. Either side may set it."""
        self._shares_group = shares_group
        self._was_killed = False
        self._silent_seconds = 0.0
        self._last_look = time.monotonic()
        self._messages: deque[Any] = deque()
        self._socket, theirs = socket.socketpair()
        self._output: socket.socket | None = None
        their_output = None
        if captures_output:
            self._output, their_output = socket.socketpair()
        self._unread = {end: bytearray() for end in (self._socket, self._output) if end}
        self._open = set(self._unread)
        variables = {_VARIABLE: str(theirs.fileno())}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        with theirs, their_output or contextlib.nullcontext():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", module, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=their_output.fileno() if their_output else None,
                stderr=subprocess.STDOUT if their_output else None,
                env={**environment, **variables},
                pass_fds=[theirs.fileno()],
                start_new_session=not shares_group,
            )
        for end in self._open:
            end.setblocking(False)
        self.send(current_objects() if objects == "ours" else objects)

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def send(self, message: Any) -> None:
        """Sends a message. A child that does not take it shows as exited or as overdue."""
        data = memoryview(_frame(message))
        with contextlib.suppress(OSError):
            while data:
                try:
                    data = data[self._socket.send(data) :]
                except BlockingIOError:
                    writable = select.poll()
                    writable.register(self._socket, select.POLLOUT)
                    if not writable.poll(1000 * POLL_SECONDS) and self.why_overdue():
                        return

    def has_message(self) -> bool:
        self._read()
        return bool(self._messages)

    def messages(self) -> Iterator[Any]:
        """Yields the messages that have come, without waiting."""
        self._read()
        while self._messages:
            yield self._messages.popleft()

    def output_lines(self) -> list[str]:
        """Returns the lines that the child has printed since the last call."""
        if not self._output:
            return []
        unread = self._receive(self._output)
        is_complete = self._output not in self._open or len(unread) > _LONGEST_LINE
        end = len(unread) if is_complete else unread.rfind(b"\n") + 1
        lines = [line.decode(errors="replace").rstrip() for line in io.BytesIO(unread[:end])]
        del unread[:end]
        return lines

    def why_lost(self) -> str:
        """Says why no further message will come, or returns "" while one may."""
        has_exited = self.status is not None
        if self.has_message():
            return ""
        return self.describe_exit() if has_exited else self.why_overdue()

    def why_overdue(self) -> str:
        """Says which limit a running child has passed, or returns "". Call it regularly."""
        now = time.monotonic()
        tick = min(now - self._last_look, _LONGEST_TICK_SECONDS)
        self._last_look = now
        self._silent_seconds += tick
        self.deadline_seconds -= tick
        self._read()
        if self.deadline_seconds < 0:
            return "hung"
        silent, stopped = self.patience
        if self._silent_seconds > silent or (self._silent_seconds > stopped and self._is_stopped()):
            return f"gave no sign of life for {self._silent_seconds:.0f} s"
        return ""

    def describe_exit(self) -> str:
        status = self.status or 0
        if status >= 0:
            return f"exited with status {status}"
        hint = " (out of memory?)" if status == -signal.SIGKILL else ""
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}{hint}"

    def terminate(self) -> None:
        self._process.terminate()
        self.signal_group(signal.SIGCONT)  # a stopped process could not obey

    def signal_group(self, number: signal.Signals) -> None:
        if self.status is None:
            self._signal_all(number)

    def kill(self, after_seconds: float = 0) -> None:
        """Gives the child that long to exit by itself, and then ends it and what it started."""
        if self._was_killed:  # by now its process id may be another's
            return
        self._was_killed = True
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, after_seconds))
        self._signal_all(signal.SIGKILL)
        self._process.wait()
        for end in self._unread:
            self._receive(end)
            end.close()
        self._open.clear()

    def _signal_all(self, number: signal.Signals) -> None:
        # macOS refuses to signal a group of zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self._shares_group:
                self._process.send_signal(number)
            else:
                os.killpg(self._process.pid, number)

    def _is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            stopped = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            return psutil.Process(self._process.pid).status() in stopped
        return False

    def _receive(self, end: socket.socket) -> bytearray:
        unread = self._unread[end]
        if end in self._open:
            try:
                data = end.recv(_READ_BYTES)
            except BlockingIOError:
                return unread
            except OSError:
                data = b""
            unread += data
            if not data:
                self._open.remove(end)
        return unread

    def _read(self) -> None:
        unread = self._receive(self._socket)
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                break
            message = pickle.loads(unread[_LENGTH.size : end])
            del unread[:end]
            self._silent_seconds = 0
            self._last_look = time.monotonic()
            if not isinstance(message, _SignOfLife):
                self._messages.append(message)
            elif message.next_deadline is not None:
                self.deadline_seconds = message.next_deadline

    @staticmethod
    def wait_for_any(children: Iterable["Child"], seconds: float = POLL_SECONDS) -> None:
        """Returns when one of them has sent or printed something, or after `seconds`."""
        readable = select.poll()
        for child in children:
            if child._messages:  # noqa: SLF001
                return
            for end in child._open:  # noqa: SLF001
                readable.register(end, select.POLLIN)
        readable.poll(1000 * max(0, seconds))


class Parent:
    """A child's line to the process that started it. Any thread may send."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._incoming = self._socket.makefile("rb")
        self._lock = threading.Lock()
        wake_when_parent_dies()
        if objects := self.receive():
            adopt(objects)

    @classmethod
    def find(cls) -> "Parent | None":
        """Returns None in a process that no `Child` started."""
        descriptor = os.environ.pop(_VARIABLE, None)
        return cls(int(descriptor)) if descriptor else None

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Any) -> bool:
        """Returns false if the parent is gone."""
        data = _frame(message)
        with self._lock, contextlib.suppress(OSError):
            self._socket.sendall(data)
            return True
        return False

    def receive(self) -> Any:
        """Waits for the next message, and returns None once the parent is gone."""
        with contextlib.suppress(OSError, EOFError, struct.error, pickle.UnpicklingError):
            (size,) = _LENGTH.unpack(self._incoming.read(_LENGTH.size))
            return pickle.loads(self._incoming.read(size))
        return None

    def set_deadline(self, seconds: float) -> None:
        """Has the parent take this process for hung, unless it calls again within `seconds`."""
        self.send(_SignOfLife(seconds))

    def start_heartbeat(
        self, is_alive: Callable[[], bool] = lambda: True, on_gone: Callable[[], object] = tuple
    ) -> None:
        def beat() -> None:
            while not is_alive() or self.send(_SignOfLife()):
                time.sleep(_HEARTBEAT_SECONDS)
            on_gone()

        threading.Thread(target=beat, name="sign-of-life", daemon=True).start()


def _leave() -> NoReturn:
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def serve_parent(main: Callable[[Parent], None]) -> NoReturn:
    """Runs a helper process: one that ends when `main` returns, or when its parent is gone."""
    parent = Parent.find()
    assert parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # its parent decides when it ends
    parent.start_heartbeat(on_gone=_leave)
    main(parent)
    os._exit(0)  # without waiting for threads that the user's code left
