"""Calls the hooks that were given to `train`, each on a thread of the caller's process."""

import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError
from ..core.stopping import POLL_SECONDS
from ..launch.display import say
from ..runs.loggers.following import LONGEST_WAIT_SECONDS, STUCK_SECONDS, follow


class Hooks:
    def __init__(self, hooks: Sequence[Any]) -> None:
        for hook in hooks:
            if isinstance(hook, type) or not hasattr(hook, "after_update"):
                raise ConfigError(f"A hook is an object with after_update(metrics), not {hook!r}.")
        self._hooks = hooks
        self.want_the_end = False
        self._threads: list[threading.Thread] = []
        self._reason = ""
        self._last_moved = 0.0

    def start(self, folder: str, updates: int) -> None:
        for hook in self._hooks:
            arguments = (hook, Path(folder), updates)
            self._threads.append(threading.Thread(target=self._run, args=arguments, daemon=True))
            self._threads[-1].start()

    def close(self, reason: str) -> None:
        self._reason = reason
        self._last_moved = time.monotonic()
        end = self._last_moved + LONGEST_WAIT_SECONDS
        for thread in self._threads:
            while thread.is_alive() and time.monotonic() < min(end, self._stuck_at):
                thread.join(POLL_SECONDS)
            if thread.is_alive():
                say("A hook did not finish in time, and is left behind.", error=True)

    @property
    def _stuck_at(self) -> float:
        return self._last_moved + STUCK_SECONDS

    def _run(self, hook: Any, folder: Path, updates: int) -> None:
        try:
            follow(hook, folder, updates, lambda: self._reason, self._note_row)
        except Exception:
            say(f"A hook failed, and the run goes on:\n{traceback.format_exc()}", error=True)

    def _note_row(self, asks_to_stop: bool) -> None:
        self._last_moved = time.monotonic()
        self.want_the_end = self.want_the_end or asks_to_stop
