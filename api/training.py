"""Trains by running `headrace train`, so the caller's signals and event loop are left alone."""

import concurrent.futures
import contextlib
import io
import os
import threading
import traceback
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ..core.child import Child
from ..core.errors import ConfigError, HeadraceError
from ..core.stopping import POLL_SECONDS, Ending, Stop
from ..launch.commands import TrainCommand
from ..launch.display import say
from ..launch.process import END
from ..runs.folder import LOGGER_WARNING, METRICS, append_warning, read_rows
from ..runs.loggers import Activity, LoggerDeadline, follow


class Hooks:
    def __init__(self, hooks: Sequence[Any]) -> None:
        for hook in hooks:
            if isinstance(hook, type) or not hasattr(hook, "after_update"):
                raise ConfigError(f"A hook is an object with after_update(metrics), not {hook!r}.")
        self._hooks = hooks
        self.want_the_end = False
        self._threads: dict[threading.Thread, LoggerDeadline] = {}
        self._folder = Path()
        self._reason = ""

    def start(self, folder: Path, updates: int) -> None:
        self._folder = folder
        for hook in self._hooks:
            deadline = LoggerDeadline()
            thread = threading.Thread(target=self._run, args=(hook, updates, deadline), daemon=True)
            self._threads[thread] = deadline
            thread.start()

    def close(self, reason: str) -> None:
        self._reason = reason
        for thread, deadline in self._threads.items():
            while thread.is_alive() and not deadline.has_run_out(is_stopping=False):
                thread.join(POLL_SECONDS)
            if thread.is_alive():
                self._warn("A hook did not finish in time, and is left behind.")

    def _run(self, hook: Any, updates: int, deadline: LoggerDeadline) -> None:
        def report(activity: Activity, asks_to_stop: bool) -> None:
            deadline.note(activity)
            self.want_the_end = self.want_the_end or asks_to_stop

        try:
            follow(hook, self._folder, updates, lambda: self._reason, report)
        except Exception:
            self._warn(f"A hook failed, and the run goes on:\n{traceback.format_exc()}")

    def _warn(self, message: str) -> None:
        say(message, error=True)
        with contextlib.suppress(OSError):
            (last,) = deque(read_rows(self._folder / METRICS), maxlen=1) or [{}]
            when = (int(last.get("steps", 0)), last.get("seconds", 0))
            append_warning(self._folder, *when, LOGGER_WARNING, message)


@dataclass(frozen=True, kw_only=True)
class Run:
    """How a run ended. Its folder's `summary.json` has more."""

    folder: Path
    reason: str
    steps: int
    mean_return: float | None


def train(
    source: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    hooks: Sequence[Any] = (),
) -> Run:
    """Trains a preset or YAML file, with `settings` (nested, or by dotted key) laid over it.

    Each of `hooks` gets `after_update(metrics)`, which may return True to stop the run, and then
    `close(reason)` if it has that.

    On KeyboardInterrupt the run saves and ends before the exception goes on. A second one gives
    up a save that is slow.
    """
    arguments = [*["--resume"] * resume, *([f"--out={os.fspath(out)}"] if out else [])]
    arguments += ["--", os.fspath(source)] if source else []
    assignments = [f"{key}={_as_yaml(key, value)}" for key, value in (settings or {}).items()]
    stop = Stop()
    hooked = Hooks(hooks)
    ending = "interrupted"
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            running = thread.submit(_run, arguments, assignments, stop, hooked)
            try:
                run = running.result()
            finally:
                _see_to_its_end(running, stop)
        ending = run.reason
        return run
    except HeadraceError as error:
        ending = str(Ending.failed(error))
        raise
    finally:
        hooked.close(ending)


def _see_to_its_end(running: "concurrent.futures.Future[Run]", stop: Stop) -> None:
    """Stops a run whose caller was interrupted, and shows any failure to save it."""
    if running.done():
        return
    stop.request("interrupted")
    try:
        if error := running.exception():
            say(f"Error: {error}", error=True)
    finally:
        stop.hurry()


def _as_yaml(key: str, value: Any) -> str:
    text = io.StringIO()
    try:
        YAML(typ="safe", pure=True).dump(value, text)
    except YAMLError:
        raise ConfigError(
            f"{key!r} should hold only numbers, text, lists and dicts. Give a path as text, and a "
            "class as 'my_module:MyClass'."
        ) from None
    return text.getvalue()


def _run(arguments: list[str], assignments: list[str], stop: Stop, hooks: Hooks) -> Run:
    command = TrainCommand(arguments, assignments)
    while not command.how_it_ended:
        Child.wait_for_any([command.child])
        for kind, value in command.advance(stop):
            if kind == "output":
                say(value)
            elif kind == "logging":
                hooks.start(*value)
            elif kind == "progress" and hooks.want_the_end:
                command.child.send(END)
    if failure := command.failure:
        raise (ConfigError if failure.status == 2 else HeadraceError)(failure.message)
    if not (summary := command.summary):
        raise HeadraceError(f"The run {command.how_it_ended}, and left no summary.")
    return Run(
        folder=command.folder,
        reason=str(summary.reason),
        steps=summary.steps,
        mean_return=summary.mean_return,
    )
