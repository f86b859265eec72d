"""What a rank tells replay in its heartbeat, and Prometheus."""

import contextlib
from collections.abc import Iterator

import torch

from ...client.heartbeat import HeartbeatSender
from ...core.machine import process_name
from ...core.vitals import Reading
from ..diagnosis import LIMITS
from ..health import KINDS
from ..state import RankState
from .hook import Hook, Metrics
from .monitor import Monitor

_LONG_WAIT = 30.0
_LONGEST_WARNING_BYTES = 210
"""Warnings are cut to this, so that one of each kind fits a heartbeat."""
_OF_THE_RUN = {
    "steps_total": "Distinct steps trained on.",
    "updates_total": "Updates made.",
    "non_finite_trajectories_total": "Trajectories dropped for NaN or infinity.",
    "skipped_steps_total": "Optimiser steps with a non-finite gradient.",
    "mean_return": "Of the last 100 episodes.",
    "rating": "Against the pool, in self-play.",
    "policy_lag": "How many updates old the last batch was.",
    "entropy": "In the last update.",
    "value_loss": "In the last update.",
    "stage": "Of the curriculum.",
}


def gpu_metrics(device: torch.device) -> dict[str, float]:
    """Utilisation and memory of the whole GPU, from NVML."""
    if device.type == "cuda":
        with contextlib.suppress(Exception):  # NVML has errors of its own, and may be absent
            return {
                "gpu_utilization": torch.cuda.utilization(device) / 100,
                "gpu_memory_bytes": torch.cuda.device_memory_used(device),
            }
    return {}


class RankTelemetry(Hook):
    def __init__(self, state: RankState, monitor: Monitor | None) -> None:
        """Only rank 0 has a `monitor`, and tells of the whole run."""
        self._rank = state.ranks.rank
        self._device = state.models.device
        self._clock = state.ranks.clock
        self._monitor = monitor
        self._state = state
        self._latest: Metrics = state.counters.metrics()
        self._gpu: dict[str, float] = {}
        self._heartbeat = HeartbeatSender(
            state.client, process_name(), self._values, self._warnings, is_rank=True
        )

    def after_update(self, metrics: Metrics) -> None:
        metrics["gpu_utilization"] = self._gpu.get("gpu_utilization")
        self._latest = metrics

    def _values(self) -> dict[str, float | None]:
        self._gpu = gpu_metrics(self._device)
        values: dict[str, float | None] = {"rank": self._rank, **self._clock.lately(), **self._gpu}
        clock = self._clock
        if (
            not clock.steps
            and clock.activity == "waiting"
            and clock.seconds()["waiting"] > _LONG_WAIT
        ):
            values["time/waiting"] = 1  # it has no shares until it has trained
        if self._monitor:
            values["version"] = self._state.version
            values |= {name: self._latest.get(name) for name in map(_metric_name, _OF_THE_RUN)}
        return values

    def _warnings(self) -> dict[str, str]:
        warnings = self._monitor.warnings.current if self._monitor else {}
        cut = {kind: text.encode()[:_LONGEST_WARNING_BYTES] for kind, text in warnings.items()}
        return {kind: data.decode(errors="ignore") for kind, data in cut.items()}

    def readings(self) -> Iterator[Reading]:
        yield from self._clock.readings("learner")
        for name, meaning in (("gpu_utilization_ratio", "Busy share"), ("gpu_memory_bytes", "Use")):
            value = self._gpu.get(name.removesuffix("_ratio"))
            yield Reading(f"headrace_learner_{name}", f"{meaning} of this rank's GPU.", value)
        if not self._monitor:
            return
        for name, meaning in _OF_THE_RUN.items():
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

    def close(self, reason: str) -> None:
        self._heartbeat.close()


def _metric_name(metric: str) -> str:
    return metric.removesuffix("_total")
