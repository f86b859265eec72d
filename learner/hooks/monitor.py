"""Rank 0's view of the whole run. A thread keeps it current while one long update runs."""

import contextlib
import dataclasses
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from ...client import DeadlineError, HeadraceError
from ...client.fleet import Fleet, survey
from ...core.limits import fill_of
from ...core.machine import resident_bytes
from ...core.stopping import Stop
from ...core.time_split import ACTOR_ACTIVITIES
from ...runs.episodes import POLICY_RETURN
from ...runs.progress import Progress
from ..diagnosis import Diagnosis, diagnose, mean_share
from ..health import ProcessHealth
from ..state import RankState
from .hook import Hook, Metrics
from .warnings import Warnings

_PERIOD_SECONDS = 0.5
_SURVEY_SECONDS = 3.0
_LOGGED_PROGRESS = ("mean_return", "steps_per_second", "queue_fill", "dropped")


class Monitor(Hook):
    """Adds the counters, the time split, the queue and the actors to an update's metrics."""

    def __init__(
        self, state: RankState, warnings: Warnings, report: Callable[[Progress], None], stop: Stop
    ) -> None:
        self.diagnosis = Diagnosis(None, "", 1)
        self.warnings = warnings
        self._state = state
        self._report = report
        self._stop = stop
        self._tables = set(map(state.job.spec.table_of, state.job.spec.policies))
        self._progress = Progress()
        self._actor_metrics: Metrics = {}
        self._seconds = state.ranks.clock.seconds()
        self._health = ProcessHealth()
        self._votes: Counter[tuple[str, bool]] = Counter()
        """By limit, and by whether any actor was running: all leave a moment before a run ends."""
        self._texts: dict[tuple[str, bool], str] = {}
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._note_counters(policy_lag=0.0)
        self._thread = threading.Thread(target=self._watch, name="monitor", daemon=True)
        self._thread.start()

    def after_update(self, metrics: Metrics) -> None:
        self._note_counters(metrics["policy_lag"])
        own = (name for name in metrics if name.startswith(POLICY_RETURN))
        self._note(returns={name.removeprefix(POLICY_RETURN): metrics[name] for name in own})
        before = self._seconds
        self._seconds = self._state.ranks.clock.seconds()
        metrics |= {f"time/{name}": total - before[name] for name, total in self._seconds.items()}
        metrics |= self._state.counters.metrics()
        metrics |= {name: getattr(self._progress, name) for name in _LOGGED_PROGRESS}
        metrics |= self._actor_metrics
        metrics |= {"seconds": self._state.pace.seconds(), "memory_bytes": resident_bytes()}

    def usual_limit(self) -> tuple[str | None, str | None]:
        """The limit that held for the longest, and the last that was said of it."""
        with self._lock:
            usual = max(self._votes, key=self._votes.__getitem__, default=None)
            return (usual[0], self._texts[usual]) if usual else (None, None)

    def _note(self, **values: Any) -> None:
        with self._lock:
            self._progress = dataclasses.replace(self._progress, **values)

    def _note_counters(self, policy_lag: float) -> None:
        counters = self._state.counters
        self._note(
            steps=counters.steps,
            stage=counters.stage,
            mean_return=counters.mean_return,
            rating=self._state.models.rating,
            held_out_loss=counters.held_out_loss,
            steps_per_second=self._state.pace.steps_per_second,
            policy_lag=policy_lag,
        )

    def _watch(self) -> None:
        while not self._closed.wait(_PERIOD_SECONDS):
            # The training loop is the one to end the run for a refusal, or a full disk.
            with contextlib.suppress(HeadraceError, OSError):
                try:
                    self._take_in(survey(self._state.client, _SURVEY_SECONDS))
                except DeadlineError as error:
                    text = f"Replay is the limit: waiting for {error.awaited}."
                    self._note_diagnosis(self.diagnosis._replace(limit="replay", text=text))
            self._show()

    def _show(self) -> None:
        self._report(dataclasses.replace(self._progress, warnings=self.warnings.current))

    def _take_in(self, fleet: Fleet) -> None:
        if tables := [table for name, table in fleet.tables.items() if name in self._tables]:
            dropped = sum(sum(table.dropped.values()) for table in tables)
            self._note(queue_fill=max(map(fill_of, tables)), dropped=dropped)
        shares = {f"actor_time/{a}": mean_share(fleet.actors, a) for a in ACTOR_ACTIVITIES}
        self._actor_metrics = shares | {"actors": sum(not a.is_silent for a in fleet.actors)}
        self._note_diagnosis(diagnose(fleet))
        updates = self._state.ranks.clock.updates
        self.warnings.note(self._health.examine(fleet, time.monotonic(), updates))

    def _note_diagnosis(self, found: Diagnosis) -> None:
        if self._stop or self._closed.is_set():  # the others are leaving, which is no fault
            return
        with self._lock:
            self.diagnosis = found
            if found.limit and self._progress.steps:
                kind = (found.limit, bool(self._actor_metrics.get("actors")))
                self._votes[kind] += 1
                self._texts[kind] = found.text
                self._note(limit=found.limit, diagnosis=found.text)

    def close(self, reason: str) -> None:
        self._closed.set()
        self._thread.join(_PERIOD_SECONDS)
        self._note_counters(self._progress.policy_lag)
        self._show()
