"""Does a Python caller's work in child processes, which leaves its signals and state alone."""

import concurrent.futures
import contextvars
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.child import Child
from ..core.errors import ConfigError, HeadraceError
from ..core.objects import Objects, using
from ..core.stopping import POLL_SECONDS, Stop
from ..launch.commands import Command
from ..launch.display import say

JOB_VARIABLE = "HEADRACE_JOB"

_FLAGS = re.compile(
    r"(?<![\w-])--(resume|out|env|against|opening|policy|onnx|grid|search|trials|seeds)"
    r"(?: ID)?(?![\w=-])"
)
_KEYWORDS = {"resume": "resume=True", "env": "env=...", "onnx": "export_onnx"}

Listener = Callable[[Command, str, Any], None]
"""A listener hears the kind and the value of each of a command's events."""
Started = TypeVar("Started", bound=Command)


def run_to_end(
    start: Callable[[], Started],
    objects: Objects,
    listen: Listener,
    refresh: Callable[[], None] = lambda: None,
) -> Started:
    """Starts a command with these objects, and returns it once it has ended without a failure.

    A thread follows the command, so that KeyboardInterrupt only ever finds the caller's thread
    waiting or in `refresh`. The command is then stopped, and may save, before that propagates.
    """
    stop = Stop()
    with using(objects), concurrent.futures.ThreadPoolExecutor(1) as thread:
        running = thread.submit(contextvars.copy_context().run, _follow, start, listen, stop)
        try:
            while concurrent.futures.wait([running], POLL_SECONDS).not_done:
                refresh()
        finally:
            _stop_and_wait(running, stop)
    command: Started = running.result()
    return command


def _follow(start: Callable[[], Command], listen: Listener, stop: Stop) -> Any:
    command = start()
    while not command.exit_description:
        Child.wait_for_any([command.child])
        for kind, value in command.advance(stop):
            if kind == "output":
                say(value)
            else:
                listen(command, kind, value)
    if failure := command.failure:
        error_class = ConfigError if failure.status == 2 else HeadraceError
        raise error_class(_FLAGS.sub(_as_keyword, failure.message))
    return command


def _as_keyword(flag: re.Match[str]) -> str:
    return f"`{_KEYWORDS.get(flag[1], flag[1])}`"


def _stop_and_wait(running: "concurrent.futures.Future[Any]", stop: Stop) -> None:
    """Stops a command whose caller was interrupted, and shows any failure to save."""
    if running.done():
        return
    stop.request("interrupted")
    try:
        if error := running.exception():
            say(f"Error: {error}", error=True)
    finally:
        stop.hurry()


def run_job(name: str, objects: Objects, **options: Any) -> Any:
    """Returns the result of one of the jobs in `worker.py`."""
    # Any user can read a command line, and the options may hold a password.
    variables = {JOB_VARIABLE: json.dumps([name, options], default=str)}
    results: list[Any] = []

    def listen(_: Command, kind: str, value: Any) -> None:
        if kind == "result":
            results.append(value)

    command = run_to_end(lambda: Command([], variables, f"{__package__}.worker"), objects, listen)
    if not results:
        raise HeadraceError(f"The process that was to {name} {command.exit_description}.")
    return results[0]
