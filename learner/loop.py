"""A rank's loop: agree on a batch, update, count, and decide whether to go on."""

import contextlib
import logging
import time

from ..client import Client
from ..core.errors import DeadlineError, HeadraceError
from ..core.machine import HeapTrimmer
from ..core.patience import patiently
from ..core.stopping import Stop
from ..policy.spec import RunSpec
from .config import Job
from .feed import Feed
from .gathering import Gathering
from .held_out import HeldOut
from .model import Model
from .progress import Counters
from .ranks import Ranks
from .records import Records
from .screening import stand_in
from .share import Share, make_share
from .sources.buffer import Buffer
from .sources.episodes import Episodes
from .sources.queue import Queue
from .sources.source import Setting, Source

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
        gathering = Gathering(ranks, job.learner.straggler_seconds)
        kind = Buffer if spec.q else Episodes if spec.dataset else Queue
        source = kind(Setting(client, job, spec, ranks, counters))
        held_out = HeldOut(job, self._model, ranks, counters)
        if (prefetch := job.learner.prefetch) is None:
            prefetch = 0 if kind is Queue and device.type == "cpu" else 1
        feed, trimmer = Feed(source, spec, prefetch, device), HeapTrimmer()

        def take(seconds: float) -> Share | None:
            if records:  # no data would come of weights that could not be published
                records.publisher.check()
            return feed.take(seconds)

        with contextlib.closing(feed):
            while not (end := self._why_over(source)):
                self._publish(spec, finished=False)
                self._clock.begin("waiting")
                share, sizes = gathering.wait(take, source.is_dry)
                self._clock.begin("update")
                figures = self._train(source, share, sizes, spec)
                self._clock.begin("other")
                if share:
                    feed.release()
                del share
                trimmer.after_work()
                self._version += 1
                held_out.measure_if_due(is_last=bool(self._why_over(source)))
                if figures:
                    self._after_update(figures)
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
        self, source: Source, share: Share | None, sizes: list[int], spec: RunSpec
    ) -> dict[str, float]:
        """The update's figures, or none if the batch held nothing new."""
        figures: dict[str, float] = {}
        if source.admit(share):
            mine = share or make_share(stand_in(spec), spec, self._model.network.device)
            mine.forget_stale_values(self._version)
            figures = self._model.update(mine.trajectories, sizes, self._counters)
            figures |= self._count(share, sizes, source, figures)
        source.settle(share)
        return figures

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

        return patiently(attempt, self._stop, 1.0)

    def _why_over(self, source: Source) -> str:
        job, counters = self._job, self._counters
        if job.curriculum.is_last(counters.stage) and counters.has_reached(job.target_return):
            return f"reached the target return of {job.target_return:g}"
        for unit, limit in (("steps", job.steps), ("updates", job.updates)):
            if limit and getattr(counters, unit) >= limit:
                return f"reached the limit of {limit:,} {unit}"
        return source.why_over()

    def _count(
        self, share: Share | None, sizes: list[int], source: Source, figures: dict[str, float]
    ) -> dict[str, float]:
        counters = self._counters
        mine = (share.steps, share.returns, share.mean_version) if share else (0, [], 0.0)
        lag = 0.0
        reports = self._ranks.gather((*mine, *source.screen.take_counts()))
        for size, report in zip(sizes, reports, strict=True):
            steps, returns, version, non_finite, foreign = report
            counters.steps += steps
            counters.episodes += len(returns)
            counters.note_returns([value for stage, value in returns if stage == counters.stage])
            counters.non_finite_trajectories += non_finite
            counters.foreign_trajectories += foreign
            lag += 0 if self._job.dataset else (self._version - version) * size / sum(sizes)
        counters.updates += 1
        counters.skipped_steps += int(figures["skipped_steps"])
        self._clock.steps += sizes[self._ranks.rank] * self._job.spec.actor.unroll
        self._clock.updates += 1
        before, self._seconds = self._seconds, self._clock.seconds()
        spent = {f"time/{name}": total - before[name] for name, total in self._seconds.items()}
        return {"policy_lag": lag, "starved_ranks": sizes.count(0), **spent}

    def _after_update(self, figures: dict[str, float]) -> None:
        job, counters, records = self._job, self._counters, self._records
        if records:
            records.note_update(figures)
        self._check_gradients(int(figures["skipped_steps"]), int(figures["optimizer_steps"]))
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
