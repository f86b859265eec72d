"""One process that the launcher started."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..core.stopping import POLL_SECONDS, Stop
from . import parent_watch

_LONGEST_LINE = 1 << 20


class Child:
    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        on_event: Callable[["Child", str, Any], None],
    ) -> None:
        """Its environment is ours and `variables`, less our own flags, which are not its."""
        self.name = name
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HEADRACE_")}
        self._was_killed = False
        events, their_events = socket.socketpair()
        output, their_output = socket.socketpair()
        with their_events, their_output:
            # In a session of its own, Ctrl-C reaches only the launcher, which stops all in order.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "headrace.cli", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=their_output.fileno(),
                stderr=subprocess.STDOUT,
                env={**inherited, **variables, parent_watch.VARIABLE: str(their_events.fileno())},
                pass_fds=[their_events.fileno()],
                start_new_session=True,
            )
        self._events = events
        self._requests: set[bytes] = set()
        self._readers = [
            asyncio.create_task(_each_line(events, lambda line: on_event(self, *json.loads(line)))),
            asyncio.create_task(_each_line(output, lambda line: on_event(self, "output", line))),
        ]

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def terminate(self) -> None:
        self._process.terminate()
        self.signal_group(signal.SIGCONT)  # a stopped process could not obey

    def ask_to_end(self) -> None:
        """Has a run finish in order, with its last evaluation."""
        self._request(parent_watch.END)

    def _request(self, request: bytes) -> None:
        if request not in self._requests:
            self._requests.add(request)
            with contextlib.suppress(OSError):
                self._events.send(request)

    async def see_through(
        self, stop: Stop, is_unwanted: Callable[[], bool] = lambda: False
    ) -> None:
        """Waits for the child to exit, and passes on a request to stop and a second signal."""
        while self.status is None:
            await asyncio.sleep(POLL_SECONDS)
            if stop or is_unwanted():
                self.terminate()
            if stop.is_hurried():
                self._request(parent_watch.HURRY)
        await self.drain()

    def signal_group(self, number: signal.Signals) -> None:
        if self.status is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def kill(self) -> None:
        """Also ends what its environments started, which is in its process group."""
        if not self._was_killed:  # by now the number may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._was_killed = True
        self._process.wait()

    async def drain(self) -> None:
        """Reads the last output of a child that has exited."""
        await asyncio.wait(self._readers, timeout=0.3)

    def describe_exit(self) -> str:
        status = self.status or 0
        if status >= 0:
            return f"exited with status {status}"
        hint = " (out of memory?)" if status == -signal.SIGKILL else ""
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}{hint}"


async def _each_line(source: socket.socket, handle: Callable[[str], None]) -> None:
    reader, writer = await asyncio.open_connection(sock=source, limit=_LONGEST_LINE)
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while not reader.at_eof():
            with contextlib.suppress(ValueError):  # an endless line, or one cut off by a kill
                if line := await reader.readline():
                    handle(line.decode(errors="replace").rstrip())
