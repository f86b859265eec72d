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
from .validator import HostBatch

_FULL_ENOUGH_TO_SHUFFLE = 0.5
_LOOK_AGAIN_SECONDS = 0.02


class DatasetSource(Source):
    """Feeders, shards and readers may repeat or lose a piece when they die. Coverage knows."""

    publish_every = None

    def __init__(self, state: RankState) -> None:
        super().__init__(state)
        config, size = self._job.dataset, self._spec.dataset
        assert config
        assert size
        self._epochs, self._orders = config.epochs, config.epochs * (size.episodes - size.held_out)
        self._reading, self._is_dry, self._new = self._size, False, list[Piece]()
        self._dispatcher = None
        if self._ranks.rank == 0:
            coverage = self._counters.coverage
            self._dispatcher = Dispatcher(self._client, self._spec, coverage, self._orders)

    def fetch(self, closed: Stop) -> HostBatch:
        self._rows: HostBatch | None = None
        return retry(self._add_to_share, closed, report_after=REPORT_AFTER_SECONDS)

    def _add_to_share(self, seconds: float) -> HostBatch:
        """Once every order is filled, the last pieces are read singly, and a share may be short."""
        if self._dispatcher:
            self._dispatcher.check()
        table, orders = tables_of(self._client, seconds)
        is_ending, rows = are_all_filled(orders), self._rows
        self._is_dry = is_ending and not table.queued and not rows
        if not (is_ending or rows or fill_of(table) >= _FULL_ENOUGH_TO_SHUFFLE):
            time.sleep(_LOOK_AGAIN_SECONDS)
            raise DeadlineError.after(seconds, "feeders to fill half of the table")
        is_short = rows or (is_ending and table.queued < self._size)
        try:
            while not rows or len(rows) < self._size:
                if kept := self._validate(self._read(1 if is_short else self._size, seconds)):
                    self._rows = rows = rows + kept if rows else kept
                    self._is_dry = False
                if not is_short and (not rows or len(rows) < self._size):
                    raise DeadlineError.after(seconds, "pieces of this run")
        except DeadlineError:
            if not (rows and is_short and is_ending):
                raise
        return rows

    def _read(self, count: int, seconds: float) -> Batch:
        if count != self._reading:
            self._batches.close()
            self._batches, self._reading = self._client.batches(TABLE, count, prefetch=0), count
        batch = self._batches.next(timeout=seconds)
        self._batches.acknowledge()
        return batch

    def is_dry(self) -> bool:
        return self._is_dry

    def admit(self, share: RankBatch | None) -> bool:
        by_rank = self._ranks.all_gather(share.pieces if share else [])
        pieces = [Piece(*piece) for theirs in by_rank for piece in theirs]
        verdicts = self._counters.coverage.are_new(pieces)
        self._new = [piece for piece, is_new in zip(pieces, verdicts, strict=True) if is_new]
        if share and (real := share.trajectories.real) is not None:
            first = sum(map(len, by_rank[: self._ranks.rank]))
            mine = verdicts[first : first + len(share.pieces)]
            share.steps = sum(p.steps * new for p, new in zip(share.pieces, mine, strict=True))
            if not all(mine):
                real &= torch.tensor(mine, device=real.device)[:, None]
        return any(piece.steps for piece in self._new)

    def settle(self, share: RankBatch | None) -> None:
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
