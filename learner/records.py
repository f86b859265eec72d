"""What only rank 0 does: publish, log, save and sum up."""

from collections.abc import Callable
from contextlib import closing

from ..client import Client
from .config import Job
from .metrics_log import MetricsLog
from .model import Model
from .monitor import Monitor
from .progress import Pace, Progress, Summary
from .publisher import Publisher
from .restoring import Start
from .run_folder import write_summary
from .saver import Saver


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
        self._saver = Saver(job, model, start.checkpoint)
        self._monitor = Monitor(client, report)
        self.publisher = Publisher(client)
        self._show(0.0)

    def _show(self, policy_lag: float) -> None:
        counters = self._counters
        self._monitor.note(
            steps=counters.steps,
            stage=counters.stage,
            mean_return=counters.mean_return,
            steps_per_second=self._pace.steps_per_second,
            policy_lag=policy_lag,
        )

    def note_update(self, figures: dict[str, float]) -> None:
        counters = self._counters
        self._pace.note(counters.steps)
        self._show(figures["policy_lag"])
        values = vars(counters) | vars(self._monitor.progress) | {"seconds": self._pace.seconds()}
        del values["recent_returns"], values["steps"]
        self._metrics.write(counters.steps, figures | values)

    def save_if_due(self) -> None:
        if self._saver.is_due(self._counters.updates):
            self._saver.save(self._counters, self._pace.seconds())

    def finish(self, reason: str) -> Summary:
        """Writes the summary even if the last checkpoint cannot be written."""
        counters, folder = self._counters, self._job.folder
        try:
            with closing(self._monitor), closing(self._metrics), closing(self.publisher):
                self._saver.save(counters, self._pace.seconds())
                self._saver.wait()
        except Exception as error:
            reason = f"failed: {error}"
            raise
        finally:
            newest = self._saver.newest
            summary = Summary(
                reason=reason,
                steps=counters.steps,
                updates=counters.updates,
                episodes=counters.episodes,
                stage=counters.stage,
                seconds=self._pace.seconds(),
                steps_per_second=self._pace.steps_per_second,
                mean_return=counters.mean_return,
                checkpoint=str(newest.relative_to(folder)) if newest else None,
            )
            write_summary(folder, summary)
        return summary
