"""A helper process that can hang or crash without harming the one that started it.

The two exchange lines of JSON. The helper ends when its standard input does.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn


class Sidecar:
    def __init__(self, module: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-Pu", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, name="sidecar", daemon=True)
        self._reader.start()

    @property
    def is_gone(self) -> bool:
        """It has ended, and all its answers have been taken."""
        if self._process.poll() is None:
            return False
        self._reader.join(0.05)  # a child of its own may hold the pipe open
        return self._answers.empty()

    def send(self, request: Any) -> None:
        """For a few small requests: they must fit the pipe."""
        assert self._process.stdin
        with contextlib.suppress(OSError):  # `is_gone` tells
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()

    def answers(self, seconds: float = 0) -> Iterator[Any]:
        """Those that have come. It waits that long for the first."""
        with contextlib.suppress(queue.Empty):
            yield self._answers.get(timeout=seconds)
            while True:
                yield self._answers.get_nowait()

    def kill(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # it was killed in mid-line
                    self._answers.put(json.loads(line))


def serve(main: Callable[["queue.SimpleQueue[Any]", Callable[[Any], None]], None]) -> NoReturn:
    """The helper's side. `main` is given the requests, and a function that answers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # its parent decides when it ends
    inputs = os.fdopen(os.dup(0), "rb")
    outputs = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the user's code prints must not join the answers
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        for line in inputs:
            requests.put(json.loads(line))
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    main(requests, lambda answer: print(json.dumps(answer), file=outputs))
    os._exit(0)
