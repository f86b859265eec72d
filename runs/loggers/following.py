"""Hands the rows of metrics.jsonl to a hook as they are written.

The file is the queue, so a slow hook loses no row and takes no memory from the learner.
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...core.stopping import POLL_SECONDS
from ..folder import METRICS

STUCK_SECONDS = 20.0
"""Once the run is over, a hook that takes no row for this long is given up."""
LONGEST_WAIT_SECONDS = 300.0
STOPPED_BY_A_HOOK = "a hook asked to stop"


def follow(
    hook: Any,
    folder: Path,
    after_updates: int,
    why_over: Callable[[], str],
    on_row: Callable[[bool], None],
) -> None:
    """Returns once the run is over and the hook closed. `on_row` hears whether it asks to stop."""
    with (folder / METRICS).open("rb") as file:
        while True:
            reason = why_over()  # first, so that no row comes between the last read and it
            while (line := file.readline()).endswith(b"\n"):
                if (row := json.loads(line)).get("updates", 0) > after_updates:
                    on_row(hook.after_update(row) is True)
            file.seek(-len(line), 1)
            if reason:
                break
            time.sleep(POLL_SECONDS)
    if hasattr(hook, "close"):
        hook.close(reason)
