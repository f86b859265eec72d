"""Finds an environment's spaces in a subprocess, so that its code never runs in this one."""

import contextlib
import os
import signal
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from ..core.errors import HeadraceError, describe
from ..core.spaces import EnvConfig, Spaces
from ..core.stopping import POLL_SECONDS, Stop

_SECONDS_TO_EXIT = 2.0


def find_spaces_apart(config: EnvConfig, stop: Stop) -> Spaces:
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-Pu", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # out of Ctrl-C's reach, and its own children end with it
        )
    try:
        ours.send(config)
        while not ours.poll(POLL_SECONDS) and process.poll() is None:
            stop.check()
        answer: Spaces | HeadraceError | None = ours.recv() if ours.poll() else None
    except (EOFError, ConnectionError):
        answer = None
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0 if stop else _SECONDS_TO_EXIT)
        with process, ours, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    if isinstance(answer, Spaces):
        return answer
    status = process.returncode
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    raise answer or HeadraceError(f"Building {config.id} ended its process: {how}.")


def _answer(connection: Connection) -> None:
    from .registry import find_spaces

    answer: Spaces | HeadraceError
    try:
        answer = find_spaces(connection.recv())
    except Exception as error:
        answer = error if isinstance(error, HeadraceError) else HeadraceError(describe(error))
    connection.send(answer)


if __name__ == "__main__":
    _answer(Connection(int(sys.argv[1])))
    os._exit(0)  # without waiting for threads that the environment left
