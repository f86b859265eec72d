"""Hands the rows of metrics.jsonl to a logger or hook as they are written.

The file is the queue, so a slow one loses no row and takes no memory from the learner.
"""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from ...core.stopping import POLL_SECONDS, STALLED_SECONDS
from ..folder import METRICS

STOPPED_BY_A_HOOK = "a hook asked to stop"

Activity = Literal["starting", "logging", "closing"]

_LONGEST_SECONDS = 600.0
# How long each activity may show no progress. W&B uploads its whole backlog as it closes.
_AFTER_A_FINISH = {"starting": _LONGEST_SECONDS, "logging": 20.0, "closing": _LONGEST_SECONDS}
_AFTER_A_STOP = {"starting": 3.0, "logging": 3.0, "closing": STALLED_SECONDS}


class Patience:
    """Decides how long a run that is over waits for one logger."""

    def __init__(self) -> None:
        self._activity: Activity = "starting"
        self._last_heard = time.monotonic()
        self._over_at = self._stopped_at = math.inf

    def note(self, activity: Activity) -> None:
        self._activity = activity
        self._last_heard = time.monotonic()

    def has_run_out(self, is_stopping: bool) -> bool:
        """The wait begins with the first call. `is_stopping` means after a signal or a failure."""
        now = time.monotonic()
        self._over_at = min(self._over_at, now)
        if is_stopping:
            self._stopped_at = min(self._stopped_at, now)
        allowed = (_AFTER_A_STOP if is_stopping else _AFTER_A_FINISH)[self._activity]
        return now > min(
            max(self._last_heard, self._over_at) + allowed,
            self._over_at + _LONGEST_SECONDS,
            self._stopped_at + STALLED_SECONDS,
        )


def follow(
    hook: Any,
    folder: Path,
    after_updates: int,
    why_over: Callable[[], str],
    report: Callable[[Activity, bool], None],
) -> None:
    """Returns once the run is over and the hook closed.

    `report` hears of each row and of the closing, and whether the hook asks the run to stop.
    """
    report("logging", False)
    with (folder / METRICS).open("rb") as file:
        while True:
            reason = why_over()  # first, so that no row comes between the last read and it
            while (line := file.readline()).endswith(b"\n"):
                if (row := json.loads(line)).get("updates", 0) > after_updates:
                    report("logging", hook.after_update(row) is True)
            file.seek(-len(line), 1)
            if reason:
                break
            time.sleep(POLL_SECONDS)
    if hasattr(hook, "close"):
        report("closing", False)
        hook.close(reason)
