"""Runs each of `loggers` in a process of its own, where it cannot harm the run."""

import logging
import time

from ...core.sidecar import Sidecar
from ...core.stopping import POLL_SECONDS, Stop
from ...runs.loggers.config import LoggerConfig
from ...runs.loggers.following import LONGEST_WAIT_SECONDS, STOPPED_BY_A_HOOK, STUCK_SECONDS
from ..state import RankState
from .hook import Hook, Metrics

log = logging.getLogger(__name__)

_HURRIED_SECONDS = 3.0


class _Logger:
    def __init__(self, state: RankState, config: LoggerConfig) -> None:
        self.name = config.type
        self.is_over = False
        self.last_heard = time.monotonic()
        self.process = Sidecar("headrace.runs.loggers.main")
        self._state = state
        settings = config.model_dump(mode="json")
        self.process.send([str(state.job.folder.absolute()), state.counters.updates, settings])

    def hear(self, seconds: float = 0) -> None:
        for answer in self.process.answers(seconds):
            self.last_heard = time.monotonic()
            self.is_over = "stop" not in answer
            if answer.get("stop"):
                self._state.ask_to_end(STOPPED_BY_A_HOOK)
            elif "error" in answer:
                self.give_up(f"failed: {answer['error']}")
        if not self.is_over and self.process.is_gone:
            self.give_up("died.")

    def give_up(self, why: str) -> None:
        self.is_over = True
        log.warning("The logger %s %s\nThe run's metrics.jsonl has all its rows.", self.name, why)


class Loggers(Hook):
    def __init__(self, state: RankState, stop: Stop) -> None:
        self._loggers = [_Logger(state, config) for config in state.job.loggers]
        self._state = state
        self._stop = stop

    def after_update(self, metrics: Metrics) -> None:
        for logger in self._loggers:
            logger.hear()
        if self._stop.is_end_wished:
            self._state.ask_to_end(STOPPED_BY_A_HOOK)

    def close(self, reason: str) -> None:
        """It comes last, so that nothing of the run's own waits for a logger."""
        end = time.monotonic() + LONGEST_WAIT_SECONDS
        for logger in self._loggers:
            logger.process.send(reason[:1000] or "the run ended")
            logger.last_heard = time.monotonic()
        while busy := [logger for logger in self._loggers if not logger.is_over]:
            if self._stop or reason.startswith("failed"):
                end = min(end, time.monotonic() + _HURRIED_SECONDS)
            for logger in busy:
                logger.hear(POLL_SECONDS / len(busy))
                is_late = time.monotonic() > min(end, logger.last_heard + STUCK_SECONDS)
                if is_late and not logger.is_over:
                    logger.give_up("did not finish in time.")
        for logger in self._loggers:
            logger.process.kill()
