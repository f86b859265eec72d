"""Runs each of `loggers` in a process of its own, where it cannot harm the run."""

import contextlib
import logging
from collections.abc import Callable

from ...core.credentials import mask_message
from ...core.sidecar import Sidecar
from ...core.stopping import POLL_SECONDS, Stop, saving
from ...runs.folder import LOGGER_WARNING, append_warning
from ...runs.loggers import STOPPED_BY_A_HOOK, LoggerConfig, Patience
from ..state import RankState
from .base import Callback, Metrics

log = logging.getLogger(__name__)


class _Logger:
    def __init__(self, state: RankState, config: LoggerConfig) -> None:
        self.name = config.type
        self.is_over = False
        self.patience = Patience()
        self.process = Sidecar("headrace.runs.loggers")
        self._state = state
        self._args = config.args
        settings = config.model_dump(mode="json")
        self.process.send([str(state.job.folder.absolute()), state.counters.updates, settings])

    def hear(self, seconds: float = 0) -> None:
        for answer in self.process.answers(seconds):
            if "activity" in answer:
                self.patience.note(answer["activity"])
            else:
                self.is_over = True
            if answer.get("stop"):
                self._state.ask_to_end(STOPPED_BY_A_HOOK)
            elif "error" in answer:
                self.give_up(f"failed: {answer['error']}")
        if not self.is_over and self.process.is_gone:
            self.give_up("died.")

    def give_up(self, why: str) -> None:
        self.is_over = True
        state = self._state
        message = f"The logger {self.name} {mask_message(why, self._args)}"
        log.warning("%s\nThe run's metrics.jsonl has all its rows.", message)
        when = (state.counters.steps, state.pace.seconds())
        with contextlib.suppress(OSError):  # a full disk is told of by those that need it
            append_warning(state.job.folder, *when, LOGGER_WARNING, message)


class Loggers(Callback):
    def __init__(self, state: RankState, stop: Stop, on_saved: Callable[[], None]) -> None:
        """`on_saved` is called if, after a request to stop, only loggers keep the learner alive."""
        self._loggers = [_Logger(state, config) for config in state.job.loggers]
        self._state = state
        self._stop = stop
        self._on_saved = on_saved

    def after_update(self, metrics: Metrics) -> None:
        for logger in self._loggers:
            logger.hear()
        if self._stop.is_end_wished:
            self._state.ask_to_end(STOPPED_BY_A_HOOK)

    def close(self, reason: str) -> None:
        """Waits for the loggers. It comes last, so that nothing of the run's own waits for them."""
        has_failed = reason.startswith("failed")
        has_told = has_failed
        for logger in self._loggers:
            logger.process.send(reason[:1000] or "the run ended")
        while busy := [logger for logger in self._loggers if not logger.is_over]:
            if self._stop and not has_told:
                has_told = True
                self._on_saved()
            for logger in busy:
                with saving(f"the logger {logger.name}"):
                    logger.hear(POLL_SECONDS / len(busy))
                is_late = logger.patience.has_run_out(bool(self._stop) or has_failed)
                if (is_late or self._stop.is_hurried()) and not logger.is_over:
                    logger.give_up("did not finish in time.")
        for logger in self._loggers:
            logger.process.kill()
