"""Reads a rank's batches from a queue, a queue with a fixed lag, or a replay buffer."""

import contextlib
import math
import threading
from collections import deque

import numpy as np

from ..agents.config import REPORTS, table_of_rank
from ..agents.fields import EndedEpisode, read_report
from ..agents.recency import recency_factors
from ..client import Batch, Batches, DeadlineError
from ..core.codec import Array
from ..core.errors import HeadraceError
from ..core.protocol import MAX_PRIORITY
from ..core.stopping import POLL_SECONDS, Stop, retry
from .batches import NO_KEY, HostBatch, RankBatch, Validator, join
from .demonstrations import Demonstrations
from .hindsight import Relabeller
from .state import RankState

REPORT_AFTER_SECONDS = 60.0

_REPORTS_PREFETCH = 256

_MAX_LOCKSTEP_PREFETCH = 64


class Source:
    """A source reads one policy's batches from replay, for one rank.

    The prefetcher's thread calls `fetch` and `close`. All ranks call the other methods together.
    """

    publish_every: int | None = 1
    """The actors get new weights after this many updates, or never if it is None."""

    def __init__(
        self, state: RankState, max_steps: int | None = None, on_host: int = 0, policy: str = ""
    ) -> None:
        """Opens the policy's table.

        Of the prefetched batches, `on_host` are received and decoded while another is copied to the
        device.
        """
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
        """Ranks that have data wait this long for a rank that has none."""
        self._batches = self._open(max_steps)

    def _open(self, max_steps: int | None) -> Batches:
        return self._client.batches(
            self._table,
            self._size // self._spec.block,
            prefetch=self._on_host,
            max_steps=max_steps,
            over_all_shards=True,
        )

    def fetch(self, closed: Stop) -> HostBatch:
        """Reads until it has more than half a batch of valid trajectories, and returns them.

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
        """Returns whether no more data is on its way to this rank."""
        return False

    def accept(self, batch: RankBatch | None) -> bool:
        """Returns whether any rank has something to train on. The loop asks before each update."""
        return True

    def acknowledge(self, batch: RankBatch | None) -> None:
        """Sends back or records what came of the batch. The loop calls this after each update."""

    def why_over(self) -> str:
        """Returns why the run is over, or an empty string while it goes on."""
        return self._job.limit_reached(self._counters) or self._state.agreed_end


class QueueSource(Source):
    """This source reads on-policy data: each trajectory once, and as fresh as possible."""

    def __init__(self, state: RankState, policy: str = "") -> None:
        # Queue depth is policy lag, so the table holds just the batches that are being made ready.
        batches = max(1, state.prefetch)
        super().__init__(state, batches * state.job.algorithm.batch_steps, batches - 1, policy)


class Reports:
    """This class reads the actors' reports of new steps and episodes. Any thread may use it.

    A buffer's trajectories are sampled many times or never, so steps cannot be counted from them.
    """

    def __init__(self, state: RankState) -> None:
        self._first_version = state.first_version
        self._reports = state.client.batches(REPORTS, 1, prefetch=_REPORTS_PREFETCH)
        self._lock = threading.Lock()
        self._steps = 0
        self._episodes: list[EndedEpisode] = []

    def read(self) -> None:
        """Adds up the reports that have arrived. Raises if the server has no table of reports."""
        with self._lock, contextlib.suppress(DeadlineError):
            for _ in range(_REPORTS_PREFETCH):
                batch = self._reports.next(timeout=0)
                report = {name: rows[0] for name, rows in batch.data.items()}
                if report["run"][0] == self._first_version:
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
    """This source samples off-policy data from a replay buffer, and sends new priorities back."""

    publish_every = 8  # its updates are small and many, and old weights do no harm

    def __init__(
        self, state: RankState, policy: str, reports: Reports, relabeller: Relabeller | None = None
    ) -> None:
        super().__init__(state, policy=policy)
        self._relabeller = relabeller
        config = self._job.demonstrations
        self._demonstrations = config and Demonstrations(state, config, self._size)
        self._reports = reports
        self._unsent_priorities: deque[tuple[Array, Array]] = deque()

    def fetch(self, closed: Stop) -> HostBatch:
        fetched = super().fetch(closed)
        if self._demonstrations:
            fetched = self._demonstrations.mix_into(fetched, closed)
        if self._relabeller:
            self._relabeller.relabel(fetched, self._counters.stage)
        fetched.steps, fetched.episodes = self._reports.take()
        return fetched

    def close(self) -> None:
        if self._demonstrations:
            self._demonstrations.close()
        super().close()

    def _next(self, seconds: float) -> Batch:
        while self._unsent_priorities:
            with contextlib.suppress(DeadlineError):  # the next sample of each makes up for it
                self._client.update_priorities(
                    self._table, *self._unsent_priorities.popleft(), timeout=POLL_SECONDS
                )
        try:
            return super()._next(seconds)
        except DeadlineError:
            self._reports.read()  # raises if the reports have no table, which starves the buffer
            raise

    def _validate(self, batch: Batch) -> HostBatch | None:
        fetched = self.validator.validate(batch)
        kept = self.validator.kept
        if not kept.all():  # without a priority of 0, they would be sampled again and again
            self._unsent_priorities.append((batch.keys[~kept], np.zeros((~kept).sum())))
        if fetched:
            fetched.fixed["key"] = batch.keys[kept]
            # Importance weights must undo only the agent's priorities, and not the recency.
            recency = recency_factors(self._spec, fetched.fixed["policy_version"])
            frequencies = (batch.table_sizes * batch.probabilities)[kept]
            frequencies /= recency**self._job.priority_exponent
            fetched.fixed["frequency"] = frequencies[:, None]
        return fetched

    def acknowledge(self, batch: RankBatch | None) -> None:
        if batch and batch.keys is not None:
            priorities = batch.trajectories.priorities.cpu().double().numpy()
            versions = batch.trajectories.fields["policy_version"].cpu().numpy()
            priorities = priorities * recency_factors(self._spec, versions)
            if (is_sent := np.isfinite(priorities) & (batch.keys != NO_KEY)).any():
                self._unsent_priorities.append(
                    (batch.keys[is_sent], priorities[is_sent].clip(0, MAX_PRIORITY))
                )


class LockstepSource(Source):
    """This source serves `learner.fixed_lag`: every run gets the same rows in the same order."""

    def __init__(self, state: RankState, policy: str) -> None:
        super().__init__(state, policy=policy)
        self.patience_seconds = math.inf
        blocks = self._size // self._spec.block
        self._rows = range(self._ranks.rank * blocks, (self._ranks.rank + 1) * blocks)
        self._stage = -1
        self._batch_number = 0
        """The last batch had this number within its curriculum stage."""

    def _open(self, max_steps: int | None) -> Batches:
        """Reads trajectories singly, so that one left by an earlier run takes no row's place."""
        prefetch = min(self._size, _MAX_LOCKSTEP_PREFETCH)
        return self._client.batches(table_of_rank(self._ranks.rank), 1, prefetch=prefetch)

    def fetch(self, closed: Stop) -> HostBatch:
        by_row: dict[int, HostBatch | None] = {}
        while len(by_row) < len(self._rows):
            batch = retry(self._next, closed, report_after=REPORT_AFTER_SECONDS)
            kept = self._validate(batch)
            if batch.data["run"][0, 0] != self._spec.tag:
                continue
            if not by_row:
                stage = int(batch.data["stage"][0, 0])
                self._batch_number = self._batch_number + 1 if stage == self._stage else 0
                self._stage = stage
            number, row = batch.data["place"][0, 0].tolist()
            if number != self._batch_number or row in by_row or row not in self._rows:
                raise HeadraceError(
                    "An actor joined late or took another's place, so learner.fixed_lag cannot be "
                    "kept. Start exactly actor.count actors, and go on with --resume."
                )
            by_row[row] = kept
        valid = [kept for row in self._rows if (kept := by_row[row])]
        if not valid:
            raise HeadraceError(
                "All of a rank's batch was non-finite, and learner.fixed_lag allows no other. Look "
                "for NaN or infinity in the environment's output."
            )
        return join(valid)
