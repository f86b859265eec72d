"""Rank 0's view of the whole run. It stays current while one long update runs."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from ...agents.spec import TABLE
from ...client.blocking import Client
from ...client.fleet import Fleet, survey
from ...core.errors import DeadlineError, HeadraceError
from ...core.limits import fill_of
from ...core.time_split import ACTOR_ACTIVITIES
from ...experiment.job import Job
from ...runs.folder import append_warning
from ...runs.progress import Progress
from ..diagnosis import Diagnosis, diagnose, mean_share
from ..health import Findings, Learning, Processes

log = logging.getLogger(__name__)

_PERIOD_SECONDS, _SURVEY_SECONDS = 0.5, 3.0


class Monitor:
    def __init__(
        self,
        job: Job,
        client: Client,
        report: Callable[[Progress], None],
        clock: Callable[[], float],
    ) -> None:
        self.progress = Progress()
        self.diagnosis = Diagnosis(None, "", 1)
        self.actor_metrics: dict[str, float | None] = {}
        self._folder, self._client, self._report, self._clock = job.folder, client, report, clock
        self._learning = Learning(job.spec.spaces, not (job.spec.q or job.dataset))
        self._processes = Processes()
        self._votes: Counter[str] = Counter()
        self._updates = 0
        self._texts: dict[str, str] = {}
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="monitor", daemon=True)
        self._thread.start()

    def note(self, **values: Any) -> None:
        with self._lock:
            self.progress = dataclasses.replace(self.progress, **values)

    def examine_update(self, metrics: dict[str, float]) -> None:
        self._updates += 1
        self._note_findings(self._learning.examine(metrics))

    def usual_limit(self) -> tuple[str | None, str | None]:
        """The limit that held for the longest, and the last that was said of it."""
        with self._lock:
            limit = max(self._votes, key=self._votes.__getitem__, default=None)
            return limit, self._texts[limit] if limit else None

    def _note_findings(self, findings: Findings) -> None:
        with self._lock:
            progress = self.progress
            for kind, message in findings.items():
                if message and kind not in progress.warnings:
                    log.warning("Warning: %s", message, extra={"kind": kind})
                    append_warning(self._folder, progress.steps, self._clock(), kind, message)
            self.note(warnings={k: v for k, v in (progress.warnings | findings).items() if v})

    def _watch(self) -> None:
        while not self._closed.wait(_PERIOD_SECONDS):
            # The training loop is the one to end the run for a refusal, or a full disk.
            with contextlib.suppress(HeadraceError, OSError):
                try:
                    self._take_in(survey(self._client, _SURVEY_SECONDS))
                except DeadlineError as error:
                    text = f"Replay is the limit: waiting for {error.awaited}."
                    self._note_diagnosis(self.diagnosis._replace(limit="replay", text=text))
            self._report(self.progress)

    def _take_in(self, fleet: Fleet) -> None:
        if table := fleet.tables.get(TABLE):
            self.note(queue_fill=fill_of(table), dropped=sum(table.dropped.values()))
        shares = {f"actor_time/{a}": mean_share(fleet.actors, a) for a in ACTOR_ACTIVITIES}
        self.actor_metrics = shares | {"actors": sum(not a.is_silent for a in fleet.actors)}
        self._note_diagnosis(diagnose(fleet))
        self._note_findings(self._processes.examine(fleet, time.monotonic(), self._updates))

    def _note_diagnosis(self, found: Diagnosis) -> None:
        with self._lock:
            self.diagnosis = found
            if found.limit and self.progress.steps:
                self._votes[found.limit] += 1
                self._texts[found.limit] = found.text
                self.note(limit=found.limit, diagnosis=found.text)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_PERIOD_SECONDS)
        self._report(self.progress)
