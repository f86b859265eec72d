"""Watches the whole run from rank 0, sends each rank's heartbeat, and writes the summary."""

import contextlib
import dataclasses
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...client import DeadlineError, HeadraceError
from ...client.fleet import Fleet, HeartbeatSender, fetch_status
from ...core.machine import process_name, resident_bytes
from ...core.protocol import fill_ratio
from ...core.stopping import Ending, Stop
from ...core.vitals import ACTOR_ACTIVITIES, Reading
from ...runs.folder import read_summary, write_summary
from ...runs.progress import POLICY_RETURN, Progress, Summary
from ..diagnosis import LIMITS, Diagnosis, diagnose, mean_share
from ..health import KINDS, ProcessHealth
from ..state import RankState
from .base import Callback, Metrics
from .checkpoints import Checkpoints
from .metrics import Warnings

_PERIOD_SECONDS = 0.5
_STATUS_TIMEOUT_SECONDS = 3.0
_LOGGED_PROGRESS = ("mean_return", "steps_per_second", "queue_fill", "dropped")

_LONG_WAIT_SECONDS = 30.0
_MAX_WARNING_BYTES = 210
"""Warnings are cut to this length, so that one of each kind fits in a heartbeat."""
_RUN_METRICS = {
    "steps_total": "Distinct steps trained on.",
    "updates_total": "Updates made.",
    "non_finite_trajectories_total": "Trajectories dropped for NaN or infinity.",
    "skipped_steps_total": "Optimiser steps with a non-finite gradient.",
    "mean_return": "Mean return of the last 100 episodes.",
    "rating": "Elo rating against the pool, in self-play.",
    "policy_lag": "How many updates old the last batch was.",
    "entropy": "Policy entropy in the last update.",
    "value_loss": "Value loss in the last update.",
    "stage": "Current stage of the curriculum.",
}
"""Rank 0 exports these metrics of the whole run, each with its Prometheus help text."""


class Monitor(Callback):
    """The monitor adds the counters, the time split, and the queue's and actors' metrics."""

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
        self._diagnosis_counts: Counter[tuple[str, bool]] = Counter()
        """Diagnoses are counted by limit, and by whether any actor was running.

        All actors exit a moment before a run ends, and that must not replace the usual text.
        """
        self._diagnosis_texts: dict[tuple[str, bool], str] = {}
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._note_counters(policy_lag=0.0)
        self._thread = threading.Thread(target=self._watch, name="monitor", daemon=True)
        self._thread.start()

    def after_update(self, metrics: Metrics) -> None:
        self._note_counters(metrics["policy_lag"])
        names = (name for name in metrics if name.startswith(POLICY_RETURN))
        self._note(returns={name.removeprefix(POLICY_RETURN): metrics[name] for name in names})
        before = self._seconds
        self._seconds = self._state.ranks.clock.seconds()
        metrics |= {f"time/{name}": total - before[name] for name, total in self._seconds.items()}
        metrics |= self._state.counters.metrics()
        metrics |= {name: getattr(self._progress, name) for name in _LOGGED_PROGRESS}
        metrics |= self._actor_metrics
        metrics |= {"seconds": self._state.pace.seconds(), "memory_bytes": resident_bytes()}

    def usual_limit(self) -> tuple[str | None, str | None]:
        """Returns the bottleneck that was diagnosed most often, and its latest description."""
        with self._lock:
            usual = max(
                self._diagnosis_counts, key=self._diagnosis_counts.__getitem__, default=None
            )
            return (usual[0], self._diagnosis_texts[usual]) if usual else (None, None)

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
            # If replay refuses or the disk is full, the training loop ends the run.
            with contextlib.suppress(HeadraceError, OSError):
                try:
                    self._note_fleet(fetch_status(self._state.client, _STATUS_TIMEOUT_SECONDS))
                except DeadlineError as error:
                    text = f"Replay is the limit: waiting for {error.awaited}."
                    self._note_diagnosis(self.diagnosis._replace(limit="replay", text=text))
            self._show()

    def _show(self) -> None:
        self._report(dataclasses.replace(self._progress, warnings=self.warnings.current))

    def _note_fleet(self, fleet: Fleet) -> None:
        if tables := [table for name, table in fleet.tables.items() if name in self._tables]:
            blocks = sum(sum(table.dropped.values()) for table in tables)
            dropped = blocks * self._state.job.spec.block
            self._note(queue_fill=max(map(fill_ratio, tables)), dropped=dropped)
        shares = {f"actor_time/{a}": mean_share(fleet.actors, a) for a in ACTOR_ACTIVITIES}
        self._actor_metrics = shares | {"actors": sum(not a.is_silent for a in fleet.actors)}
        self._note_diagnosis(diagnose(fleet))
        updates = self._state.ranks.clock.updates
        self.warnings.note(self._health.examine(fleet, time.monotonic(), updates))

    def _note_diagnosis(self, diagnosis: Diagnosis) -> None:
        if self._stop or self._closed.is_set():  # the other processes are exiting, as they should
            return
        with self._lock:
            self.diagnosis = diagnosis
            if diagnosis.limit and self._progress.steps:
                kind = (diagnosis.limit, bool(self._actor_metrics.get("actors")))
                self._diagnosis_counts[kind] += 1
                self._diagnosis_texts[kind] = diagnosis.text
                self._note(limit=diagnosis.limit, diagnosis=diagnosis.text)

    def close(self, reason: Ending) -> None:
        self._closed.set()
        self._thread.join(_PERIOD_SECONDS)
        self._note_counters(self._progress.policy_lag)
        self._show()


def gpu_metrics(device: torch.device) -> dict[str, float]:
    """Returns the utilisation and memory use of the whole GPU, from NVML."""
    if device.type == "cuda":
        with contextlib.suppress(Exception):  # NVML has errors of its own, and may be absent
            return {
                "gpu_utilization": torch.cuda.utilization(device) / 100,
                "gpu_memory_bytes": torch.cuda.device_memory_used(device),
            }
    return {}


class RankTelemetry(Callback):
    """This callback reports a rank's metrics in its heartbeat, and to Prometheus."""

    def __init__(self, state: RankState, monitor: Monitor | None) -> None:
        """Starts the heartbeat. Only rank 0 has a `monitor`, and reports on the whole run."""
        self._rank = state.ranks.rank
        self._device = state.models.device
        self._clock = state.ranks.clock
        self._monitor = monitor
        self._state = state
        self._latest: Metrics = state.counters.metrics()
        self._gpu: dict[str, float] = {}
        self._heartbeat = HeartbeatSender(
            state.client, process_name(), self._heartbeat_values, self._warnings, is_rank=True
        )

    def after_update(self, metrics: Metrics) -> None:
        metrics["gpu_utilization"] = self._gpu.get("gpu_utilization")
        self._latest = metrics

    def _heartbeat_values(self) -> dict[str, float | None]:
        self._gpu = gpu_metrics(self._device)
        values: dict[str, float | None] = {"rank": self._rank, **self._clock.recent(), **self._gpu}
        clock = self._clock
        awaits_first_batch = not clock.steps and clock.activity == "waiting"
        if awaits_first_batch and clock.seconds()["waiting"] > _LONG_WAIT_SECONDS:
            values["time/waiting"] = 1  # the clock has no shares until the rank has trained
        if self._state.job.learner.fixed_lag == 0:
            values["takes_turns"] = 1
        if self._monitor:
            values["version"] = self._state.version
            values |= {name: self._latest.get(name) for name in map(_metric_name, _RUN_METRICS)}
        return values

    def _warnings(self) -> dict[str, str]:
        warnings = self._monitor.warnings.current if self._monitor else {}
        cut = {kind: text.encode()[:_MAX_WARNING_BYTES] for kind, text in warnings.items()}
        return {kind: data.decode(errors="ignore") for kind, data in cut.items()}

    def readings(self) -> Iterator[Reading]:
        yield from self._clock.readings("learner")
        for name, meaning in (("gpu_utilization_ratio", "Busy share"), ("gpu_memory_bytes", "Use")):
            value = self._gpu.get(name.removesuffix("_ratio"))
            yield Reading(f"headrace_learner_{name}", f"{meaning} of this rank's GPU.", value)
        if not self._monitor:
            return
        for name, meaning in _RUN_METRICS.items():
            yield Reading(f"headrace_learner_{name}", meaning, self._latest.get(_metric_name(name)))
        steps = self._latest.get("steps")
        yield Reading("headrace_learner_run_steps", "Steps of the run, over all resumes.", steps)
        limit, _, wanted = self._monitor.diagnosis
        yield Reading("headrace_learner_actors_wanted", "How many actors it could use.", wanted)
        for part in LIMITS:
            yield Reading(
                "headrace_learner_limit", "1 for the limit.", part == limit, {"limit": part}
            )
        for kind in KINDS:
            holds = kind in self._warnings()
            yield Reading("headrace_learner_warning", "1 while it holds.", holds, {"kind": kind})

    def close(self, reason: Ending) -> None:
        self._heartbeat.close()


def _metric_name(metric: str) -> str:
    return metric.removesuffix("_total")


class SummaryWriter(Callback):
    def __init__(self, state: RankState, monitor: Monitor, checkpoints: Checkpoints) -> None:
        self.summary: Summary | None = None
        self._state = state
        self._monitor = monitor
        self._checkpoints = checkpoints

    def close(self, reason: Ending) -> None:
        counters = self._state.counters
        folder = self._state.job.folder
        newest = self._checkpoints.newest
        steps_per_second = self._state.pace.steps_per_second
        limit, diagnosis = self._monitor.usual_limit()
        if counters.updates == self._state.first_update and (earlier := read_summary(folder)):
            # A finished run that is started again has nothing newer to say.
            steps_per_second = earlier.steps_per_second
            limit = earlier.limit
            diagnosis = earlier.diagnosis
        self.summary = Summary(
            reason=reason,
            outcome=reason.outcome,
            steps=counters.steps,
            updates=counters.updates,
            episodes=counters.episodes,
            stage=counters.stage,
            seconds=self._state.pace.seconds(),
            steps_per_second=steps_per_second,
            mean_return=counters.mean_return,
            checkpoint=str(newest.relative_to(folder)) if newest else None,
            limit=limit,
            diagnosis=diagnosis,
            held_out_loss=counters.held_out_loss,
            rating=self._state.models.rating,
        )
        write_summary(folder, self.summary)
