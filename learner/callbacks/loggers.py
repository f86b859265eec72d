"""Runs each of `loggers` in a process of its own, where it cannot harm the run."""

import contextlib
import logging
from collections.abc import Callable

from ...core.child import Child
from ...core.credentials import mask_message
from ...core.stopping import POLL_SECONDS, Ending, Stop, saving
from ...runs.folder import LOGGER_WARNING, append_warning
from ...runs.loggers import STOPPED_BY_A_HOOK, LoggerConfig, LoggerDeadline
from ..state import RankState
from .base import Callback, Metrics

log = logging.getLogger(__name__)


class _Logger:
    """This class is the learner's handle on one logger's process."""

    def __init__(self, state: RankState, config: LoggerConfig) -> None:
        self.name = config.type
        self.is_over = False
        self.deadline = LoggerDeadline()
        self._state = state
        self._args = config.args
        self.process = Child(config.type, "headrace.runs.loggers", shares_group=True)
        self.process.send((state.job.folder.absolute(), state.counters.updates, config))

    def listen(self) -> None:
        """Handles the logger's messages. The last is a string: an error, or empty on success."""
        for message in self.process.messages():
            if isinstance(message, str):
                self.is_over = True
                if message:
                    self.give_up(f"failed: {message}")
                continue
            activity, asks_to_stop = message
            self.deadline.note(activity)
            if asks_to_stop:
                self._state.ask_to_end(STOPPED_BY_A_HOOK)
        if not self.is_over and self.process.why_lost():
            self.give_up("died.")

    def give_up(self, why: str) -> None:
        self.is_over = True
        state = self._state
        message = f"The logger {self.name} {mask_message(why, self._args)}"
        log.warning("%s\nThe run's metrics.jsonl has all its rows.", message)
        when = (state.counters.steps, state.pace.seconds())
        with contextlib.suppress(OSError):  # the run's own writes report a full disk
            append_warning(state.job.folder, *when, LOGGER_WARNING, message)


class Loggers(Callback):
    def __init__(self, state: RankState, stop: Stop, on_saved: Callable[[], None]) -> None:
        """Starts the loggers. `on_saved` runs if only they keep a stopped learner alive."""
        self._loggers = [_Logger(state, config) for config in state.job.loggers]
        self._state = state
        self._stop = stop
        self._on_saved = on_saved

    def after_update(self, metrics: Metrics) -> None:
        for logger in self._loggers:
            logger.listen()
        if self._stop.is_finish_requested:
            self._state.ask_to_end(STOPPED_BY_A_HOOK)

    def close(self, reason: Ending) -> None:
        """Waits for the loggers. This callback comes last, so that they delay no other."""
        has_failed = reason.outcome == "failed"
        has_notified = has_failed
        for logger in self._loggers:
            logger.process.send(reason or Ending("the run ended"))
        while busy := [logger for logger in self._loggers if not logger.is_over]:
            if self._stop and not has_notified:
                has_notified = True
                self._on_saved()
            for logger in busy:
                with saving(f"the logger {logger.name}"):
                    Child.wait_for_any([logger.process], POLL_SECONDS / len(busy))
                    logger.listen()
                is_late = logger.deadline.has_run_out(bool(self._stop) or has_failed)
                if (is_late or self._stop.is_hurried()) and not logger.is_over:
                    logger.give_up("did not finish in time.")
        for logger in self._loggers:
            logger.process.kill()
