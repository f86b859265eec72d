"""What only rank 0 does: publish, log, save and sum up."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from ..client import Client
from ..core.machine import resident_bytes
from ..experiment.job import Job
from ..runs.folder import read_summary, write_summary
from ..runs.progress import Pace, Progress, Summary
from .hooks.checkpoints import Saver
from .hooks.metrics import MetricsLog
from .hooks.monitor import Monitor
from .hooks.publisher import WeightsPublisher
from .model import Model
from .restore import Start

_LOGGED_PROGRESS = ("mean_return", "steps_per_second", "queue_fill", "dropped")


class Records:
    def __init__(
        self,
        job: Job,
        model: Model,
        start: Start,
        client: Client,
        report: Callable[[Progress], None],
    ) -> None:
        self._job, self._counters = job, start.counters
        self._pace = Pace(start.counters.steps, start.seconds)
        self._metrics = MetricsLog(job.folder, start.counters.steps)
        self._saver = Saver(job, model, start.checkpoint, start.counters)
        self.monitor = Monitor(job, client, report, self._pace.seconds)
        self.publisher = WeightsPublisher(client)
        self.latest: dict[str, Any] = start.counters.metrics()
        """The metrics of the last update."""
        self.gpu_utilization: float | None = None
        self._first_update = start.counters.updates
        self._show(0.0)

    def _show(self, policy_lag: float) -> None:
        counters = self._counters
        self.monitor.note(
            steps=counters.steps,
            stage=counters.stage,
            mean_return=counters.mean_return,
            held_out_loss=counters.held_out_loss,
            steps_per_second=self._pace.steps_per_second,
            policy_lag=policy_lag,
        )

    def note_update(self, metrics: dict[str, float]) -> None:
        counters = self._counters
        self._pace.note(counters.steps)
        self._show(metrics["policy_lag"])
        self.monitor.examine_update(metrics)
        progress = self.monitor.progress
        self.latest = {
            **metrics,
            **counters.metrics(),
            **{name: getattr(progress, name) for name in _LOGGED_PROGRESS},
            **self.monitor.actor_metrics,
            "seconds": self._pace.seconds(),
            "memory_bytes": resident_bytes(),
            "gpu_utilization": self.gpu_utilization,
        }
        self._metrics.write(counters.steps, {k: v for k, v in self.latest.items() if k != "steps"})

    def save_if_due(self) -> None:
        if self._saver.is_due(self._counters.updates):
            self._saver.save(self._counters, self._pace.seconds())

    def finish(self, reason: str) -> Summary:
        """Writes the summary even if the last checkpoint cannot be written."""
        try:
            with closing(self.monitor), closing(self._metrics), closing(self.publisher):
                self._saver.save_last(self._counters, self._pace.seconds())
        except Exception as error:
            reason = f"failed: {error}"
            raise
        finally:
            summary = self._sum_up(reason)
            write_summary(self._job.folder, summary)
        return summary

    def _sum_up(self, reason: str) -> Summary:
        counters, folder, newest = self._counters, self._job.folder, self._saver.newest
        pace, (limit, diagnosis) = self._pace.steps_per_second, self.monitor.usual_limit()
        if counters.updates == self._first_update and (earlier := read_summary(folder)):
            # A finished run that is started again has nothing newer to say.
            pace, limit, diagnosis = earlier.steps_per_second, earlier.limit, earlier.diagnosis
        return Summary(
            reason=reason,
            steps=counters.steps,
            updates=counters.updates,
            episodes=counters.episodes,
            stage=counters.stage,
            seconds=self._pace.seconds(),
            steps_per_second=pace,
            mean_return=counters.mean_return,
            checkpoint=str(newest.relative_to(folder)) if newest else None,
            limit=limit,
            diagnosis=diagnosis,
            held_out_loss=counters.held_out_loss,
        )
