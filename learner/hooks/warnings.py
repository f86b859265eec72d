"""Logs and stores the signs that a run is going wrong, and knows which of them hold now."""

import logging
import threading

from ...runs.folder import append_warning
from ..health import Findings, LearningHealth
from ..state import RankState
from .hook import Hook, Metrics

log = logging.getLogger(__name__)


class Warnings(Hook):
    def __init__(self, state: RankState) -> None:
        self.current: dict[str, str] = {}
        """The warnings that hold now, by kind."""
        self._state = state
        self._health = LearningHealth(state.job.spec.spaces, state.job.algorithm.plan.is_on_policy)
        self._lock = threading.Lock()

    def after_update(self, metrics: Metrics) -> None:
        self.note(self._health.examine(metrics))

    def note(self, findings: Findings) -> None:
        """Logs the warnings that are new. Any thread may call it."""
        state = self._state
        with self._lock:
            for kind, message in findings.items():
                if message and kind not in self.current:
                    log.warning("Warning: %s", message, extra={"kind": kind})
                    when = (state.counters.steps, state.pace.seconds())
                    append_warning(state.job.folder, *when, kind, message)
            self.current = {kind: text for kind, text in (self.current | findings).items() if text}
