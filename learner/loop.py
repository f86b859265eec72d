"""A rank's loop: agree on a batch, update, count, and decide whether to go on."""

import contextlib
import logging
import time

from ..agents.spec import RunSpec
from ..client import Client
from ..core.errors import DeadlineError, HeadraceError
from ..core.machine import HeapTrimmer
from ..core.retry import retry
from ..core.stopping import Stop
from ..experiment.job import Job
from ..runs.progress import Counters
from .data.batch import RankBatch, make_rank_batch
from .data.buffer import BufferSource
from .data.dataset import DatasetSource
from .data.prefetcher import Prefetcher
from .data.queue import QueueSource
from .data.source import Setting, Source
from .data.validator import placeholder
from .distributed.barrier import StragglerBarrier
from .distributed.ranks import Ranks
from .hooks.held_out import HeldOut
from .model import Model
from .records import Records

log = logging.getLogger(__name__)

_OFF_POLICY_PERIOD = 8
"""Updates between publications. They are small and many, and old weights do no harm there."""


class Loop:
    """All ranks hold the same counters, so each comes to the same decisions by itself."""

    def __init__(
        self,
        job: Job,
        model: Model,
        counters: Counters,
        ranks: Ranks,
        records: Records | None,
        stop: Stop,
    ) -> None:
        self._clock, self._seconds = ranks.clock, ranks.clock.seconds()
        self._job, self._model, self._counters = job, model, counters
        self._ranks, self._records, self._stop = ranks, records, stop
        self._version = self._bad_updates = 0

    def run(self, client: Client) -> str:
        """Returns why the run is over, unless it is stopped first."""
        job, ranks, records, counters = self._job, self._ranks, self._records, self._counters
        self._version, device = self._choose_first_version(client), self._model.network.device
        counters.origin = counters.origin or self._version
        life = {"first_version": self._version, "first_update": counters.updates}
        spec = job.spec.model_copy(update=life | {"origin": counters.origin})
        barrier = StragglerBarrier(ranks, job.learner.straggler_seconds)
        kind = BufferSource if spec.q else DatasetSource if spec.dataset else QueueSource
        source = kind(Setting(client, job, spec, ranks, counters))
        held_out = HeldOut(job, self._model, ranks, counters)
        if (prefetch := job.learner.prefetch) is None:
            prefetch = 0 if kind is QueueSource and device.type == "cpu" else 1
        feed, trimmer = Prefetcher(source, spec, prefetch, device), HeapTrimmer()

        def take(seconds: float) -> RankBatch | None:
            if records:  # no data would come of weights that could not be published
                records.publisher.check()
            return feed.take(seconds)

        with contextlib.closing(feed):
            while not (end := self._why_over(source)):
                self._publish(spec, finished=False)
                self._clock.begin("waiting")
                share, sizes = barrier.wait(take, source.is_dry)
                self._clock.begin("update")
                metrics = self._train(source, share, sizes, spec)
                self._clock.begin("other")
                if share:
                    feed.release()
                del share
                trimmer.after_work()
                self._version += 1
                held_out.measure_if_due(is_last=bool(self._why_over(source)))
                if metrics:
                    self._after_update(metrics)
        self._publish(spec, finished=True)
        return end

    def _publish(self, spec: RunSpec, finished: bool) -> None:
        """Feeders need no weights, but only to know that a run has begun, or has finished."""
        since = self._version - spec.first_version
        is_due = not since if spec.dataset else not (spec.q and since % _OFF_POLICY_PERIOD)
        if self._records and (finished or is_due):
            stage = self._counters.stage
            spec = spec.model_copy(update={"env": self._job.spec_at(stage).env, "stage": stage})
            weights = {} if spec.dataset else self._model.network.state_dict()
            self._records.publisher.publish(weights, self._version, spec, finished)

    def _train(
        self, source: Source, share: RankBatch | None, sizes: list[int], spec: RunSpec
    ) -> dict[str, float]:
        """The update's metrics, or none if the batch held nothing new."""
        metrics: dict[str, float] = {}
        if source.admit(share):
            mine = share or make_rank_batch(placeholder(spec), spec, self._model.network.device)
            mine.forget_stale_values(self._version)
            metrics = self._model.update(mine.trajectories, sizes, self._counters)
            metrics |= self._count(share, sizes, source, metrics)
        source.settle(share)
        return metrics

    def _choose_first_version(self, client: Client) -> int:
        """Actors of an earlier run follow only higher versions, and a restarted server has
        forgotten theirs. The clock has not: no run makes an update every millisecond.
        """

        def attempt(seconds: float) -> int:
            """All ranks keep voting, so that none is thought lost while replay is away."""
            mine, error = 0, DeadlineError.after(seconds, "rank 0 to reach replay")
            if self._ranks.rank == 0:
                try:
                    earlier = client.weights_version(timeout=seconds)
                    mine = max(earlier + 1, time.time_ns() // 1_000_000)
                except DeadlineError as late:
                    error = late
            if version := self._ranks.vote(mine)[0]:
                return version
            raise error

        return retry(attempt, self._stop, 1.0)

    def _why_over(self, source: Source) -> str:
        job, counters = self._job, self._counters
        if job.curriculum.is_last(counters.stage) and counters.has_reached(job.target_return):
            return f"reached the target return of {job.target_return:g}"
        for unit, limit in (("steps", job.steps), ("updates", job.updates)):
            if limit and getattr(counters, unit) >= limit:
                return f"reached the limit of {limit:,} {unit}"
        return source.why_over()

    def _count(
        self, share: RankBatch | None, sizes: list[int], source: Source, metrics: dict[str, float]
    ) -> dict[str, float]:
        counters = self._counters
        mine = (share.steps, share.returns, share.mean_version) if share else (0, [], 0.0)
        lag = 0.0
        reports = self._ranks.all_gather((*mine, *source.validator.take_counts()))
        for size, report in zip(sizes, reports, strict=True):
            steps, returns, version, non_finite, foreign = report
            counters.steps += steps
            counters.episodes += len(returns)
            counters.note_returns([value for stage, value in returns if stage == counters.stage])
            counters.non_finite_trajectories += non_finite
            counters.foreign_trajectories += foreign
            lag += 0 if self._job.dataset else (self._version - version) * size / sum(sizes)
        counters.updates += 1
        counters.skipped_steps += int(metrics["skipped_steps"])
        self._clock.steps += sizes[self._ranks.rank] * self._job.spec.actor.unroll
        self._clock.updates += 1
        before, self._seconds = self._seconds, self._clock.seconds()
        spent = {f"time/{name}": total - before[name] for name, total in self._seconds.items()}
        return {"policy_lag": lag, "starved_ranks": sizes.count(0), **spent}

    def _after_update(self, metrics: dict[str, float]) -> None:
        job, counters, records = self._job, self._counters, self._records
        if records:
            records.note_update(metrics)
        self._check_gradients(int(metrics["skipped_steps"]), int(metrics["optimizer_steps"]))
        while job.curriculum.is_due(counters):
            counters.stage, counters.recent_returns = counters.stage + 1, []
            if records:
                args = job.spec_at(counters.stage).env.args
                log.info("Stage %d from step %s: %s", counters.stage, f"{counters.steps:,}", args)
        if records:
            records.save_if_due()

    def _check_gradients(self, skipped: int, taken: int) -> None:
        if self._records and skipped:
            log.warning("Skipped a step with a non-finite gradient.")
        self._bad_updates = self._bad_updates + 1 if skipped and not taken else 0
        if self._bad_updates >= self._job.learner.max_bad_updates:
            raise HeadraceError(
                f"Every gradient of the last {self._bad_updates} updates was non-finite. Lower "
                "algorithm.learning_rate, or scale observations and rewards down."
            )
