"""Trains by running `headrace train`, so the caller's signals and event loop are left alone."""

import asyncio
import concurrent.futures
import contextlib
import io
import json
import os
import sys
import threading
import traceback
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ..core.errors import ConfigError, HeadraceError
from ..core.stopping import POLL_SECONDS, Stop
from ..launch.child import Child
from ..launch.display import say
from ..launch.parent_watch import ASSIGNMENTS_VARIABLE
from ..runs.folder import LOGGER_WARNING, METRICS, append_warning, read_rows
from ..runs.loggers import Activity, Patience, follow


class Hooks:
    def __init__(self, hooks: Sequence[Any]) -> None:
        for hook in hooks:
            if isinstance(hook, type) or not hasattr(hook, "after_update"):
                raise ConfigError(f"A hook is an object with after_update(metrics), not {hook!r}.")
        self._hooks = hooks
        self.want_the_end = False
        self._threads: dict[threading.Thread, Patience] = {}
        self._folder = Path()
        self._reason = ""

    def start(self, folder: str, updates: int) -> None:
        self._folder = Path(folder)
        for hook in self._hooks:
            patience = Patience()
            thread = threading.Thread(target=self._run, args=(hook, updates, patience), daemon=True)
            self._threads[thread] = patience
            thread.start()

    def close(self, reason: str) -> None:
        self._reason = reason
        for thread, patience in self._threads.items():
            while thread.is_alive() and not patience.has_run_out(is_stopping=False):
                thread.join(POLL_SECONDS)
            if thread.is_alive():
                self._warn("A hook did not finish in time, and is left behind.")

    def _run(self, hook: Any, updates: int, patience: Patience) -> None:
        def report(activity: Activity, asks_to_stop: bool) -> None:
            patience.note(activity)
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
    arguments = ["train", *["--resume"] * resume, *([f"--out={os.fspath(out)}"] if out else [])]
    assignments = [f"{key}={_as_yaml(key, value)}" for key, value in (settings or {}).items()]
    arguments += ["--", os.fspath(source)] if source else []
    stop = Stop()
    hooked = Hooks(hooks)
    reason = "interrupted"
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            running = thread.submit(asyncio.run, _run(arguments, assignments, stop, hooked))
            try:
                run = running.result()
            finally:
                _see_to_its_end(running, stop)
        reason = run.reason
        return run
    except HeadraceError as error:
        reason = f"failed: {error}"
        raise
    finally:
        hooked.close(reason)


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


async def _run(arguments: list[str], assignments: list[str], stop: Stop, hooks: Hooks) -> Run:
    events: dict[str, Any] = {}

    def hear(run: Child, kind: str, value: Any) -> None:
        if hooks.want_the_end:  # progress comes twice a second
            run.ask_to_end()
        if kind in ("output", "once"):
            say(value if kind == "output" else value["text"])
        elif kind == "logging":
            hooks.start(**value)
        else:
            events[kind] = value

    # The children must find the modules that the caller can import.
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    variables[ASSIGNMENTS_VARIABLE] = json.dumps(assignments)
    child = Child("run", arguments, variables, hear)
    await child.see_through(stop)
    if failure := events.get("failed"):
        raise (ConfigError if failure["status"] == 2 else HeadraceError)(failure["message"])
    if not (end := events.get("ended")):
        raise HeadraceError(f"The run {child.describe_exit()}, and left no summary.")
    figures = {name: end[name] for name in ("reason", "steps", "mean_return")}
    return Run(folder=Path(end["folder"]), **figures)
