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


class _HookRunner:
    """This class gives the rows of metrics.jsonl to the caller's hooks, each in its own thread."""

    def __init__(self, hooks: Sequence[Any]) -> None:
        for hook in hooks:
            if isinstance(hook, type) or not hasattr(hook, "after_update"):
                raise ConfigError(f"A hook is an object with after_update(metrics), not {hook!r}.")
        self._hooks = hooks
        self.asks_to_stop = False
        self._threads: dict[threading.Thread, LoggerDeadline] = {}
        self._folder = Path()
        self._reason = ""

    def start(self, folder: Path, updates: int) -> None:
        """Starts the hooks on the rows that come after the first `updates` updates."""
        self._folder = folder
        for hook in self._hooks:
            deadline = LoggerDeadline()
            thread = threading.Thread(target=self._run, args=(hook, updates, deadline), daemon=True)
            self._threads[thread] = deadline
            thread.start()

    def close(self, reason: str) -> None:
        """Tells the hooks why the run ended, and waits a limited time for each to finish."""
        self._reason = reason
        for thread, deadline in self._threads.items():
            while thread.is_alive() and not deadline.has_run_out(is_stopping=False):
                thread.join(POLL_SECONDS)
            if thread.is_alive():
                self._warn("A hook did not finish in time, and is left behind.")

    def _run(self, hook: Any, updates: int, deadline: LoggerDeadline) -> None:
        def report(activity: Activity, asks_to_stop: bool) -> None:
            deadline.note(activity)
            self.asks_to_stop = self.asks_to_stop or asks_to_stop

        try:
            follow(hook, self._folder, updates, lambda: self._reason, report)
        except Exception:
            self._warn(f"A hook failed, and the run goes on:\n{traceback.format_exc()}")

    def _warn(self, message: str) -> None:
        say(message, error=True)
        with contextlib.suppress(OSError):
            rows = deque(read_rows(self._folder / METRICS), maxlen=1)
            last = rows[0] if rows else {}
            when = (int(last.get("steps", 0)), last.get("seconds", 0))
            append_warning(self._folder, *when, LOGGER_WARNING, message)


@dataclass(frozen=True, kw_only=True)
class Run:
    """A `Run` says how training ended. The file `summary.json` in its folder has more.

    Attributes:
        folder: the run folder, which `load_policy` takes.
        reason: why the run ended, in words.
        steps: the number of environment steps trained on, over all resumes.
        mean_return: the mean return of the last 100 episodes, or None if there are none yet.
    """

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
    """Trains in child processes, and returns once the run has ended.

    On KeyboardInterrupt, the run saves and ends before the exception propagates. A second
    interrupt gives up a slow save.

    Args:
        source: the name of a preset, or the path of a YAML file.
        settings: values that override those of `source`, nested or by dotted key.
        out: the run folder, or a URL. The default is a new folder in `runs/`.
        resume: whether to go on from the last checkpoint in `out`.
        hooks: objects whose `after_update(metrics)` is called for each update, from a thread. It
            may return True to stop the run. A hook's `close(reason)`, if any, is called at the end.

    Raises:
        ConfigError: if the settings or the folder cannot be used.
        HeadraceError: if the run fails.
    """
    arguments = ["--resume"] if resume else []
    if out:
        arguments.append(f"--out={os.fspath(out)}")
    if source:
        arguments += ["--", os.fspath(source)]
    assignments = [f"{key}={_as_yaml(key, value)}" for key, value in (settings or {}).items()]
    stop = Stop()
    hook_runner = _HookRunner(hooks)
    ending = "interrupted"
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            running = thread.submit(_run, arguments, assignments, stop, hook_runner)
            try:
                run = running.result()
            finally:
                _stop_and_wait(running, stop)
        ending = run.reason
        return run
    except HeadraceError as error:
        ending = str(Ending.failed(error))
        raise
    finally:
        hook_runner.close(ending)


def _stop_and_wait(running: "concurrent.futures.Future[Run]", stop: Stop) -> None:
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


def _run(arguments: list[str], assignments: list[str], stop: Stop, hooks: _HookRunner) -> Run:
    command = TrainCommand(arguments, assignments)
    while not command.exit_description:
        Child.wait_for_any([command.child])
        for kind, value in command.advance(stop):
            if kind == "output":
                say(value)
            elif kind == "logging":
                hooks.start(*value)
            elif kind == "progress" and hooks.asks_to_stop:
                command.child.send(END)
    if failure := command.failure:
        error_class = ConfigError if failure.status == 2 else HeadraceError
        raise error_class(failure.message)
    if not (summary := command.summary):
        raise HeadraceError(f"The run {command.exit_description}, and left no summary.")
    return Run(
        folder=command.folder,
        reason=str(summary.reason),
        steps=summary.steps,
        mean_return=summary.mean_return,
    )
