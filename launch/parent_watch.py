"""A child's line to the launcher: events go up it, and its closing means the launcher is gone."""

import contextlib
import json
import os
import signal
import socket
import threading
import time
from typing import Any

from ..core.stopping import Stop
from ..core.system import wake_when_parent_dies
from ..core.vitals import Vitals

VARIABLE = "HEADRACE_LAUNCHER_FD"
READINGS_VARIABLE = "HEADRACE_LAUNCHER_READINGS"
ASSIGNMENTS_VARIABLE = "HEADRACE_LAUNCHER_ASSIGNMENTS"
END, HURRY = b"e", b"h"
"""All that comes down the line: a wish that the run finish, and a second signal."""
_READINGS_SECONDS = 1.0


class ParentWatch:
    def __init__(self, descriptor: int, stop: Stop) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._lock = threading.Lock()
        stop.heeds_second_signal = False
        stop.on_saving = lambda what: self.send("saving", what)
        wake_when_parent_dies()
        threading.Thread(target=self._watch, args=(stop,), name="parent", daemon=True).start()

    def _watch(self, stop: Stop) -> None:
        with contextlib.suppress(OSError):
            while request := self._socket.recv(1):
                if request == HURRY:
                    stop.hurry()
                else:
                    stop.is_end_wished = True
        stop.heeds_second_signal = True
        # Our output went to the launcher, and writing to it would now fail.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)
        os.dup2(nowhere, 2)
        os.killpg(0, signal.SIGCONT)
        stop.request("the launcher was killed")

    def send(self, kind: str, value: Any) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._socket.sendall(json.dumps([kind, value]).encode() + b"\n")

    def send_readings(self, vitals: Vitals) -> None:
        while True:
            self.send("readings", list(vitals.since_start()))
            time.sleep(_READINGS_SECONDS)


def private_assignments() -> list[str]:
    """Returns the parent's `--set` values. On a command line, every user could read them."""
    return list(json.loads(os.environ.pop(ASSIGNMENTS_VARIABLE, "[]")))


def find_parent(stop: Stop, vitals: Vitals) -> ParentWatch | None:
    if not (descriptor := os.environ.pop(VARIABLE, None)):
        return None
    parent = ParentWatch(int(descriptor), stop)
    if os.environ.pop(READINGS_VARIABLE, None):
        threading.Thread(target=parent.send_readings, args=(vitals,), daemon=True).start()
    return parent
