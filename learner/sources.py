"""Where a rank's batches come from: a queue, a queue with a fixed lag, or a replay buffer."""

import contextlib
import math
import threading
from collections import deque

import numpy as np

from ..agents.config import REPORTS, table_of_rank
from ..agents.fields import EndedEpisode, read_report
from ..client import Batch, Batches, DeadlineError
from ..core.codec import Array
from ..core.errors import HeadraceError
from ..core.protocol import MAX_PRIORITY
from ..core.stopping import POLL_SECONDS, Stop, retry
from .batches import HostBatch, RankBatch, Validator, join
from .state import RankState

REPORT_AFTER_SECONDS = 60.0

_REPORTS_AHEAD = 256

_MOST_AHEAD = 64


class Source:
    """Where a rank's batches come from.

    The prefetcher's thread calls `fetch` and `close`. All ranks call the rest, in step.
    """

    publish_every: int | None = 1
    """Updates between weights for the actors. None where they need no weights."""

    def __init__(
        self, state: RankState, max_steps: int | None = None, on_host: int = 0, policy: str = ""
    ) -> None:
        """`on_host` of the prefetched batches are received and decoded while another is copied."""
        self.on_device = state.prefetch - on_host
        self._on_host = on_host
        self._state = state
        self._client = state.client
        self._job = state.job
        self._spec = state.spec.policies[policy]
        self._table = state.spec.table_of(policy)
        self._ranks = state.ranks
        self._counters = state.counters
        self._size = self._job.trajectories // self._ranks.size
        self.validator = Validator(self._spec, self._job.learner.max_bad_updates * self._size)
        self.patience_seconds = self._job.learner.straggler_seconds
        """How long ranks that have data wait for one that has none."""
        self._batches = self._open(max_steps)

    def _open(self, max_steps: int | None) -> Batches:
        return self._client.batches(
            self._table,
            self._size,
            prefetch=self._on_host,
            max_steps=max_steps,
            over_all_shards=True,
        )

    def fetch(self, closed: Stop) -> HostBatch:
        """Reads until more than half a batch is valid.

        A whole update on the few trajectories that were not dropped would overfit them.
        """
        parts: list[HostBatch] = []
        while 2 * sum(map(len, parts)) <= self._size:
            batch = retry(self._next, closed, report_after=REPORT_AFTER_SECONDS)
            if kept := self._validate(batch):
                parts.append(kept)
        return join(parts)

    def _next(self, seconds: float) -> Batch:
        return self._batches.next(timeout=seconds)

    def _validate(self, batch: Batch) -> HostBatch | None:
        return self.validator.validate(batch)

    def close(self) -> None:
        self._batches.close()

    def is_exhausted(self) -> bool:
        """Whether nothing more is on its way to this rank."""
        return False

    def accept(self, batch: RankBatch | None) -> bool:
        """Before an update: whether any rank has something to train on."""
        return True

    def acknowledge(self, batch: RankBatch | None) -> None:
        """After an update: sends back or notes what came of the batch."""

    def why_over(self) -> str:
        """Why the run is over, or empty while it goes on."""
        return self._job.limit_reached(self._counters) or self._state.agreed_end


class QueueSource(Source):
    """On-policy data: each trajectory once, as fresh as can be."""

    def __init__(self, state: RankState, policy: str = "") -> None:
        # Queue depth is policy lag, so the table holds just the batches that are being made ready.
        batches = max(1, state.prefetch)
        super().__init__(state, batches * state.job.algorithm.batch_steps, batches - 1, policy)


class Reports:
    """Reads the actors' counts of new steps and episodes, for any thread that asks.

    A buffer's trajectories are drawn many times or never, so they cannot be counted themselves.
    """

    def __init__(self, state: RankState) -> None:
        self._run = state.first_version
        self._reports = state.client.batches(REPORTS, 1, prefetch=_REPORTS_AHEAD)
        self._lock = threading.Lock()
        self._steps = 0
        self._episodes: list[EndedEpisode] = []

    def read(self) -> None:
        """Takes in those that have come. It raises if the server has no table of reports."""
        with self._lock, contextlib.suppress(DeadlineError):
            for _ in range(_REPORTS_AHEAD):
                report = {
                    name: rows[0] for name, rows in self._reports.next(timeout=0).data.items()
                }
                if report["run"][0] == self._run:
                    steps, episodes = read_report(report)
                    self._steps += steps
                    self._episodes += episodes

    def take(self) -> tuple[int, list[EndedEpisode]]:
        """Returns the steps and episodes that were reported since the last call."""
        self.read()
        with self._lock:
            taken = (self._steps, self._episodes)
            self._steps, self._episodes = 0, []
        return taken

    def close(self) -> None:
        self._reports.close()


class BufferSource(Source):
    """Off-policy data: trajectories are drawn many times, by the priorities that go back."""

    publish_every = 8  # its updates are small and many, and old weights do no harm

    def __init__(self, state: RankState, policy: str, reports: Reports) -> None:
        super().__init__(state, policy=policy)
        self._reports = reports
        self._unsent: deque[tuple[Array, Array]] = deque()

    def fetch(self, closed: Stop) -> HostBatch:
        fetched = super().fetch(closed)
        fetched.steps, fetched.episodes = self._reports.take()
        return fetched

    def _next(self, seconds: float) -> Batch:
        while self._unsent:
            with contextlib.suppress(DeadlineError):  # the next draw of each will make up for it
                self._client.update_priorities(
                    self._table, *self._unsent.popleft(), timeout=POLL_SECONDS
                )
        try:
            return super()._next(seconds)
        except DeadlineError:
            self._reports.read()  # raises if their table is missing, which starves this one too
            raise

    def _validate(self, batch: Batch) -> HostBatch | None:
        fetched = self.validator.validate(batch)
        kept = self.validator.kept
        if not kept.all():  # they would come again and again
            self._unsent.append((batch.keys[~kept], np.zeros((~kept).sum())))
        if fetched:
            fetched.fixed["key"] = batch.keys[kept]
            fetched.fixed["frequency"] = (batch.table_sizes * batch.probabilities)[kept, None]
        return fetched

    def acknowledge(self, batch: RankBatch | None) -> None:
        if batch and batch.keys is not None:
            priorities = batch.trajectories.priorities.cpu().double().numpy()
            if (known := np.isfinite(priorities)).any():
                self._unsent.append((batch.keys[known], priorities[known].clip(0, MAX_PRIORITY)))


class LockstepSource(Source):
    """On-policy data under `learner.fixed_lag`: the same rows in the same order in every run."""

    def __init__(self, state: RankState, policy: str) -> None:
        super().__init__(state, policy=policy)
        self.patience_seconds = math.inf
        first = self._ranks.rank * self._size
        self._rows = range(first, first + self._size)
        self._stage = -1
        self._number = 0
        """Of the last batch, within its stage."""

    def _open(self, max_steps: int | None) -> Batches:
        """One at a time, since what an earlier run left must not take a row's place."""
        ahead = min(self._size, _MOST_AHEAD)
        return self._client.batches(table_of_rank(self._ranks.rank), 1, prefetch=ahead)

    def fetch(self, closed: Stop) -> HostBatch:
        found: dict[int, HostBatch | None] = {}
        while len(found) < self._size:
            drawn = retry(self._next, closed, report_after=REPORT_AFTER_SECONDS)
            kept = self._validate(drawn)
            if drawn.data["run"].item() != self._spec.tag:
                continue
            if not found:
                stage = drawn.data["stage"].item()
                self._number = self._number + 1 if stage == self._stage else 0
                self._stage = stage
            number, row = drawn.data["place"][0, 0].tolist()
            if number != self._number or row in found or row not in self._rows:
                raise HeadraceError(
                    "An actor joined late or took another's place, so learner.fixed_lag cannot be "
                    "kept. Start exactly actor.count actors, and go on with --resume."
                )
            found[row] = kept
        if not (valid := [kept for row in self._rows if (kept := found[row])]):
            raise HeadraceError(
                "All of a rank's batch was non-finite, and learner.fixed_lag allows no other. Look "
                "for NaN or infinity in the environment's output."
            )
        return join(valid)
