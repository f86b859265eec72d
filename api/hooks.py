"""Calls the hooks of a Python caller, in its own process, while a run trains."""

import contextlib
import contextvars
import threading
import traceback
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError
from ..core.stopping import POLL_SECONDS
from ..launch.display import say
from ..runs.folder import LOGGER_WARNING, METRICS, append_warning, read_rows
from ..runs.loggers import Activity, LoggerDeadline, follow


class HookRunner:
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
            work = (self._run, hook, updates, deadline)
            # In this context, a hook can load a policy whose network was given as an object.
            thread = threading.Thread(target=contextvars.copy_context().run, args=work, daemon=True)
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
