"""A dataset: each piece of each episode once an epoch, through a table that shuffles them."""

import time

import torch

from ...agents.fields import Piece
from ...agents.plans import TABLE
from ...client import Batch, DeadlineError
from ...core.errors import HeadraceError
from ...core.limits import fill_of
from ...core.retry import retry
from ...core.stopping import Stop
from ..state import RankState
from .batch import RankBatch
from .orders import Dispatcher, are_all_filled, tables_of
from .source import REPORT_AFTER_SECONDS, Source
from .validator import HostBatch, join

_FULL_ENOUGH_TO_SHUFFLE = 0.5
_LOOK_AGAIN_SECONDS = 0.02


class DatasetSource(Source):
    """Reads pieces of episodes, and leaves out those that a dying process repeated."""

    publish_every = None

    def __init__(self, state: RankState) -> None:
        super().__init__(state)
        config = self._job.dataset
        size = self._spec.dataset
        assert config
        assert size
        self._epochs = config.epochs
        self._orders = config.epochs * (size.episodes - size.held_out)
        self._reading = self._size
        self._is_dry = False
        self._new = list[Piece]()
        self._dispatcher = None
        if self._ranks.rank == 0:
            coverage = self._counters.coverage
            self._dispatcher = Dispatcher(self._client, self._spec, coverage, self._orders)

    def fetch(self, closed: Stop) -> HostBatch:
        self._gathered: HostBatch | None = None
        return retry(self._add_to_batch, closed, report_after=REPORT_AFTER_SECONDS)

    def _add_to_batch(self, seconds: float) -> HostBatch:
        """Reads towards a batch, or raises DeadlineError to be called again.

        Once every order is filled, the last pieces are read singly, and a batch may be short.
        """
        if self._dispatcher:
            self._dispatcher.check()
        table, orders = tables_of(self._client, seconds)
        is_ending = are_all_filled(orders)
        fetched = self._gathered
        self._is_dry = is_ending and not table.queued and not fetched
        if not (is_ending or fetched or fill_of(table) >= _FULL_ENOUGH_TO_SHUFFLE):
            time.sleep(_LOOK_AGAIN_SECONDS)
            raise DeadlineError.after(seconds, "feeders to fill half of the table")
        is_short = fetched or (is_ending and table.queued < self._size)
        try:
            while not fetched or len(fetched) < self._size:
                if kept := self._validate(self._read(1 if is_short else self._size, seconds)):
                    self._gathered = fetched = join([fetched, kept]) if fetched else kept
                    self._is_dry = False
                if not is_short and (not fetched or len(fetched) < self._size):
                    raise DeadlineError.after(seconds, "pieces of this run")
        except DeadlineError:
            if not (fetched and is_short and is_ending):
                raise
        return fetched

    def _read(self, count: int, seconds: float) -> Batch:
        if count != self._reading:
            self._batches.close()
            self._batches = self._client.batches(TABLE, count, prefetch=0)
            self._reading = count
        batch = self._batches.next(timeout=seconds)
        self._batches.acknowledge()
        return batch

    def is_dry(self) -> bool:
        return self._is_dry

    def admit(self, batch: RankBatch | None) -> bool:
        by_rank = self._ranks.all_gather(batch.pieces if batch else [])
        pieces = [Piece(*piece) for theirs in by_rank for piece in theirs]
        verdicts = self._counters.coverage.are_new(pieces)
        self._new = [piece for piece, is_new in zip(pieces, verdicts, strict=True) if is_new]
        if batch and (real := batch.trajectories.real) is not None:
            first = sum(map(len, by_rank[: self._ranks.rank]))
            mine = verdicts[first : first + len(batch.pieces)]
            batch.steps = sum(p.steps * new for p, new in zip(batch.pieces, mine, strict=True))
            if not all(mine):
                real &= torch.tensor(mine, device=real.device)[:, None]
        return any(piece.steps for piece in self._new)

    def settle(self, batch: RankBatch | None) -> None:
        self._counters.coverage.add(self._new)
        self._counters.damaged_episodes += sum(not piece.steps for piece in self._new)

    def why_over(self) -> str:
        if reason := super().why_over():
            return reason
        if next(self._counters.coverage.missing(self._orders), None) is not None:
            return ""
        if not self._counters.steps:
            raise HeadraceError("Every episode of the dataset is damaged. Check dataset.path.")
        return (
            f"finished {self._epochs:,} epochs"
            if self._epochs > 1
            else "reached the end of the data"
        )

    def close(self) -> None:
        if self._dispatcher:
            self._dispatcher.close()
        super().close()
