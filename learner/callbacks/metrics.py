"""Writes each update's metrics to metrics.jsonl and TensorBoard, and warns of bad signs in them."""

import json
import logging
import math
import socket
import statistics
import struct
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from ...agents.fields import EVALUATION, OPPONENT
from ...core.files import append_bytes, append_line, unused_name
from ...runs.folder import EVENTS, METRICS, append_warning, read_rows, set_aside_undone
from ...runs.progress import INFO_SHARE, LENGTH, RECENT_EPISODES, STD_RETURN, Counters, EpisodeMeans
from ..health import Findings, LearningHealth, ReturnWatch, StepWatch
from ..state import RankState
from .base import Callback, Metrics

log = logging.getLogger(__name__)


class EpisodeMetrics(Callback):
    """This callback adds the means of recent episodes' metrics, within the current stage."""

    def __init__(self, state: RankState) -> None:
        self._state = state
        self._stage = state.counters.stage
        self._recent = EpisodeMeans()
        self._means: Metrics = {}

    def after_update(self, metrics: Metrics) -> None:
        if self._stage != self._state.counters.stage:
            self._stage = self._state.counters.stage
            self._recent.clear()
            self._means = {}
        if ended := [each.metrics for each in self._state.episodes if each.stage == self._stage]:
            self._recent.add({k: v for k, v in each.items() if k != OPPONENT} for each in ended)
            shares = self._recent.shares().items()
            self._means = self._recent.means() | {
                INFO_SHARE + name.removeprefix("info/"): share
                for name, share in shares
                if name.startswith("info/")
            }
        metrics |= {LENGTH: None} | self._means


class SimulatorEvaluations(Callback):
    """This callback adds the means of the last `eval.episodes` that simulators have marked."""

    def __init__(self, state: RankState) -> None:
        self._state = state
        self._returns: deque[float] = deque(maxlen=state.job.evaluation.episodes)
        self._recent = EpisodeMeans(state.job.evaluation.episodes)

    def after_update(self, metrics: Metrics) -> None:
        if not (episodes := self._state.evaluation_episodes):
            return
        self._returns.extend(each.total for each in episodes)
        self._recent.add(each.metrics for each in episodes)
        metrics |= {f"eval/{k}": v for k, v in self._recent.means().items() if k != EVALUATION}
        metrics |= {
            "eval/steps": self._state.counters.steps,
            "eval/mean_return": statistics.fmean(self._returns),
            "eval/std_return": statistics.pstdev(self._returns),
        }


class MetricsLog(Callback):
    """The log frames TensorBoard's records itself, since tensorboardX syncs the disk on a flush."""

    def __init__(self, folder: Path, counters: Counters) -> None:
        """Opens the logs, and sets aside whatever a resumed run had logged after `counters`."""
        set_aside_undone(folder, counters.steps, counters.updates)
        self._metrics_path = folder / METRICS
        self._metrics_path.touch()
        name = f"{EVENTS}{int(time.time())}.{socket.gethostname()}"
        self._events_path = unused_name(folder.resolve() / name)
        self._add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        restart = SessionLog(status=SessionLog.START)
        self._add_event(Event(step=counters.steps + 1, wall_time=time.time(), session_log=restart))

    def after_update(self, metrics: Metrics) -> None:
        steps = metrics["steps"]
        values = {name: value for name, value in metrics.items() if name != "steps"}
        values = {k: v if v is not None and math.isfinite(v) else None for k, v in values.items()}
        append_line(self._metrics_path, json.dumps({"steps": steps, **values}))
        event = Event(step=steps, wall_time=time.time())
        for name, value in values.items():
            if value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        self._add_event(event)

    def _add_event(self, event: Any) -> None:
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        with_checksums = (part + struct.pack("<I", masked_crc32c(part)) for part in (length, data))
        append_bytes(self._events_path, b"".join(with_checksums))


class Warnings(Callback):
    def __init__(self, state: RankState) -> None:
        self.current: dict[str, str] = {}
        """These warnings hold now. The keys are their kinds."""
        self._state = state
        self._watches = self._new_watches()
        self._findings: dict[str, Findings] = {}
        """These findings come from each policy's last update."""
        self._lock = threading.Lock()
        self._stage = state.counters.stage
        is_trained = bool(state.job.start_from or state.counters.stage or state.counters.task)
        self._returns = ReturnWatch(starts_trained=is_trained)
        actor = state.job.spec.actor
        self._first_episodes = 2 * actor.count * actor.envs
        """The shortest episodes end first, so the mean of the first this many says little."""
        for row in read_rows(state.job.folder / METRICS):  # a resumed run has a best already
            has_enough = row.get("episodes", 0) >= max(RECENT_EPISODES, self._first_episodes)
            is_alike = (row.get("task", 0), row.get("stage")) == (state.counters.task, self._stage)
            if has_enough and "mean_return" in row and is_alike:
                mean, std = row["mean_return"], row.get(STD_RETURN, 0)
                self._returns.note(int(row["steps"]), mean, std, RECENT_EPISODES)

    def _new_watches(self) -> dict[str, tuple[LearningHealth, StepWatch]]:
        job = self._state.job
        traits = (job.algorithm.plan.is_on_policy, job.algorithm.normalize_rewards)
        return {
            name: (LearningHealth(spec.spaces, *traits), StepWatch())
            for name, spec in job.spec.policies.items()
        }

    def after_update(self, metrics: Metrics) -> None:
        counters = self._state.counters
        if counters.stage != self._stage:
            self._watches = self._new_watches()
            self._stage = counters.stage
            self._returns = ReturnWatch(starts_trained=True)
        self._examine_update(metrics)
        kl = metrics.get("kl", 0)
        returns = counters.recent_returns if counters.episodes >= self._first_episodes else []
        fall = self._returns.examine(returns, counters.steps, kl, self.current)
        # A fall is no collapse among rivals: one policy's return falls as another learns.
        if len(self._watches) == 1 and not self._state.job.spec.self_play:
            self.note({"collapse": fall})

    def _examine_update(self, metrics: Metrics) -> None:
        are_several = len(self._watches) > 1
        policy = self._state.policy if are_several else next(iter(self._watches))
        if are_several:
            metrics = {name.removesuffix(f"/{policy}"): value for name, value in metrics.items()}
        health, steps = self._watches[policy]
        found = health.examine(metrics, self._returns.has_learnt)
        found["no_step"] = steps.examine(metrics)
        prefix = f"For {policy}: " if are_several else ""
        self._findings[policy] = {kind: prefix + text for kind, text in found.items() if text}
        active = {kind: text for own in self._findings.values() for kind, text in own.items()}
        self.note(dict.fromkeys(found) | active)

    def note(self, findings: Findings) -> None:
        """Logs new warnings, and clears each kind that has no text. Any thread may call this."""
        state = self._state
        with self._lock:
            for kind, message in findings.items():
                if message and kind not in self.current:
                    log.warning("Warning: %s", message, extra={"kind": kind})
                    when = (state.counters.steps, state.pace.seconds())
                    append_warning(state.job.folder, *when, kind, message)
            self.current = {kind: text for kind, text in (self.current | findings).items() if text}
