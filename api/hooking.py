"""Calls the hooks that were given to `train`, each on a thread of the caller's process."""

import contextlib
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
from ..runs.loggers.following import Activity, Patience, follow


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
