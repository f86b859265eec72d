"""A logger follows a run's metrics.jsonl from its own process. This module needs no torch.

The file is the queue, so a slow logger loses no row and takes no memory from the learner.
"""

import concurrent.futures
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import model_validator

from ..core.child import Parent, serve_parent
from ..core.errors import ConfigError, describe
from ..core.imports import (
    built_in_or_import_path,
    check_arguments,
    import_class,
    install_command,
    require,
)
from ..core.settings import Arguments, Settings
from ..core.stopping import POLL_SECONDS, STALLED_SECONDS
from .folder import METRICS

_BUILT_IN = {
    "mlflow": "headrace.runs.trackers:MlflowLogger",
    "wandb": "headrace.runs.trackers:WandbLogger",
}

STOPPED_BY_A_HOOK = "a hook asked to stop"

Activity = Literal["starting", "logging", "closing"]

_MAX_WAIT_SECONDS = 600.0
# An activity may go this long without progress. W&B uploads its whole backlog as it closes.
_IDLE_SECONDS_AFTER_FINISH = {
    "starting": _MAX_WAIT_SECONDS,
    "logging": 20.0,
    "closing": _MAX_WAIT_SECONDS,
}
_IDLE_SECONDS_AFTER_STOP = {"starting": 3.0, "logging": 3.0, "closing": STALLED_SECONDS}


class LoggerConfig(Settings):
    type: Annotated[str, built_in_or_import_path(*_BUILT_IN)]
    """The type is `mlflow`, `wandb`, or your own logger's `module:Class`."""
    args: Arguments = {}
    """These keyword arguments go to the logger.

    MLflow takes `tracking_uri`, by default `mlflow.db` in the working folder, and `experiment`, by
    default `headrace`. W&B takes those of `wandb.init`.
    """

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, written: Any) -> Any:
        return {"type": written} if isinstance(written, str) else written

    def find_class(self) -> Any:
        if self.type in _BUILT_IN:
            require(self.type, f"The {self.type!r} extra", install_command(self.type))
        found = import_class(_BUILT_IN.get(self.type, self.type), object, "loggers")
        if not hasattr(found, "after_update"):
            raise ConfigError(f"loggers: {self.type} needs a method after_update(metrics).")
        check_arguments(found, self.args, "The logger's args")
        return found


class LoggerDeadline:
    """This deadline limits how long a run that has ended waits for one logger."""

    def __init__(self) -> None:
        self._activity: Activity = "starting"
        self._last_heard = time.monotonic()
        self._over_at = self._stopped_at = math.inf

    def note(self, activity: Activity) -> None:
        self._activity = activity
        self._last_heard = time.monotonic()

    def has_run_out(self, is_stopping: bool) -> bool:
        """Returns whether to stop waiting. The wait begins with the first call.

        `is_stopping` is true after a signal or a failure, which allows less time.
        """
        now = time.monotonic()
        self._over_at = min(self._over_at, now)
        if is_stopping:
            self._stopped_at = min(self._stopped_at, now)
        limits = _IDLE_SECONDS_AFTER_STOP if is_stopping else _IDLE_SECONDS_AFTER_FINISH
        return now > min(
            max(self._last_heard, self._over_at) + limits[self._activity],
            self._over_at + _MAX_WAIT_SECONDS,
            self._stopped_at + STALLED_SECONDS,
        )


def follow(
    hook: Any,
    folder: Path,
    after_updates: int,
    end_reason: Callable[[], str],
    report: Callable[[Activity, bool], object],
) -> None:
    """Passes each row after `after_updates` to the hook until the run ends, and then closes it.

    `end_reason` returns "" while the run goes on. `report` is called after each row and before
    closing, with the activity and with whether the hook asks the run to stop.
    """
    report("logging", False)
    with (folder / METRICS).open("rb") as file:
        while True:
            reason = end_reason()  # before reading, so that the last rows are not missed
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


def _run_logger(parent: Parent) -> None:
    """Runs one logger for a learner. It sends each activity, and at the end an error or ""."""
    folder, after_updates, config = parent.receive()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        ending = thread.submit(parent.receive)

        def end_reason() -> str:
            reason: str = (ending.done() and ending.result()) or ""
            return reason if config.type in _BUILT_IN else str(reason)  # `Ending` is not public

        try:
            logger = config.find_class()(folder, **config.args)
            follow(logger, folder, after_updates, end_reason, lambda *news: parent.send(news))
            parent.send("")
        except (Exception, SystemExit) as error:
            parent.send(describe(error) if isinstance(error, Exception) else "it called exit.")


if __name__ == "__main__":
    serve_parent(_run_logger)
