"""Feeds the learner from a dataset, and measures the loss on held-out episodes.

Rank 0 puts an order for each episode of each epoch in a replay table. A feeder process takes the
order, and sends the episode back in pieces, each as long as a trajectory.
"""

import concurrent.futures
import contextlib
import copy
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..agents.agent import Agent
from ..agents.config import ORDERS, TABLE
from ..agents.fields import Piece, trajectory_fields
from ..agents.spec import RunSpec
from ..agents.trajectories import Trajectories, to_device
from ..client import Batch, Client, DeadlineError, TableStats, Writer
from ..core.codec import Array
from ..core.errors import ConfigError, CorruptError, HeadraceError
from ..core.protocol import fill_ratio
from ..core.stopping import POLL_SECONDS, Stop, retry
from ..envs.rows import Arrays
from ..nets.layers import evaluating
from ..offline.config import DatasetConfig
from ..offline.coverage import Coverage, episode_of, split
from ..offline.dataset import open_dataset
from ..offline.episodes import cut
from .batches import HostBatch, RankBatch, join
from .callbacks.base import Callback, Metrics
from .sources import REPORT_AFTER_SECONDS, Source
from .state import RankState

_LOST_AFTER_SECONDS = 3.0
_NEVER = float("inf")
_ENDLESS = 2**31
_STEPS_PER_MESSAGE = 1000
_MAX_ORDERS_PER_MESSAGE = 32
"""Short episodes are ordered several at a time, since each message costs a feeder a round trip."""

_MIN_FILL_TO_SHUFFLE = 0.5
_FILL_POLL_SECONDS = 0.02
_STEPS_TO_JUDGE_DAMAGE = 1_000_000
_MINIBATCHES_PER_MEASUREMENT = 200

log = logging.getLogger(__name__)


def _table_stats(client: Client, seconds: float) -> tuple[TableStats, TableStats]:
    """Returns the statistics of the table of pieces, and of the table of orders."""
    tables = client.stats(timeout=seconds)
    if ORDERS not in tables:
        raise ConfigError("The replay server has no table of orders. Give it this run's YAML file.")
    return tables[TABLE], tables[ORDERS]


def _are_all_filled(orders: TableStats) -> bool:
    return bool(orders.accepted) and not orders.used_items


def _epochs_of(state: RankState) -> int | None:
    """Returns how many epochs the run has, or None if its held-out loss decides."""
    config, size = state.job.dataset, state.job.spec.dataset
    assert config
    assert size
    (model,) = state.models.by_policy.values()
    has_loss = size.held_out and type(model.agent).held_out_loss is not Agent.held_out_loss
    return config.epochs or (None if has_loss else 1)


class Dispatcher:
    """Rank 0's dispatcher sends the orders to the feeders, from a thread."""

    def __init__(self, client: Client, spec: RunSpec, coverage: Coverage, orders: int) -> None:
        self._client = client
        self._spec = spec
        self._coverage = coverage
        self._orders = orders
        self._closed = Stop()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "orders")
        self._running = self._thread.submit(self._run, client.writer(ORDERS))

    def check(self) -> None:
        """Raises the error that ended the thread, if one did."""
        if self._running.done():
            self._running.result()

    def _run(self, writer: Writer) -> None:
        """Sends the missing orders, again and again until it is closed.

        An order that is still missing once both tables stay empty was lost, so it is repeated.
        """
        spec = self._spec
        assert spec.dataset
        per_message = _STEPS_PER_MESSAGE * spec.dataset.episodes // spec.dataset.steps
        per_message = min(max(1, per_message), _MAX_ORDERS_PER_MESSAGE)
        try:
            while True:
                missing = self._coverage.missing(self._orders)
                while orders := list(itertools.islice(missing, per_message)):
                    rows = [[spec.tag, n, episode_of(n, spec.dataset, spec.seed)] for n in orders]
                    self._retry(functools.partial(writer.put, {"order": np.array(rows)}))
                self._retry(writer.flush)
                self._wait_until_idle()
        finally:
            with contextlib.suppress(DeadlineError):
                writer.close(timeout=0)

    def _retry(self, call: Callable[..., None]) -> None:
        retry(lambda seconds: call(timeout=seconds), self._closed, report_after=_NEVER)

    def _wait_until_idle(self) -> None:
        busy_at = time.monotonic()
        while time.monotonic() - busy_at < _LOST_AFTER_SECONDS:
            time.sleep(POLL_SECONDS)
            read_stats = functools.partial(_table_stats, self._client)
            if any(table.used_items for table in retry(read_stats, self._closed, 1.0, _NEVER)):
                busy_at = time.monotonic()

    def close(self) -> None:
        self._closed.request("closed")
        self._thread.shutdown()


class DatasetSource(Source):
    """This source reads pieces of episodes, and ignores any that a dying process repeated."""

    publish_every = None

    def __init__(self, state: RankState) -> None:
        super().__init__(state)
        config = self._job.dataset
        size = self._spec.dataset
        assert config
        assert size
        self._config = config
        self._dataset_size = size
        self._epochs = _epochs_of(state)
        self._orders = (self._epochs or _ENDLESS) * (size.episodes - size.held_out)
        self._read_size = self._size
        self._is_exhausted = False
        self._new_pieces = list[Piece]()
        self._dispatcher = None
        if self._ranks.rank == 0:
            coverage = self._counters.coverage
            self._dispatcher = Dispatcher(self._client, self._spec, coverage, self._orders)

    def fetch(self, closed: Stop) -> HostBatch:
        self._partial_batch: HostBatch | None = None
        return retry(self._add_to_batch, closed, report_after=REPORT_AFTER_SECONDS)

    def _add_to_batch(self, seconds: float) -> HostBatch:
        """Adds pieces to the batch, and returns it when complete. Raises DeadlineError until then.

        Once every order is filled, the last pieces are read one at a time, and a batch may be
        short.
        """
        if self._dispatcher:
            self._dispatcher.check()
        table, orders = _table_stats(self._client, seconds)
        is_ending = _are_all_filled(orders)
        fetched = self._partial_batch
        self._is_exhausted = is_ending and not table.queued and not fetched
        if not (is_ending or fetched or fill_ratio(table) >= _MIN_FILL_TO_SHUFFLE):
            time.sleep(_FILL_POLL_SECONDS)
            raise DeadlineError.after(seconds, "feeders to fill half of the table")
        is_short = fetched or (is_ending and table.queued < self._size)
        try:
            while not fetched or len(fetched) < self._size:
                if kept := self._validate(self._read(1 if is_short else self._size, seconds)):
                    fetched = join([fetched, kept]) if fetched else kept
                    self._partial_batch = fetched
                    self._is_exhausted = False
                if not is_short and (not fetched or len(fetched) < self._size):
                    raise DeadlineError.after(seconds, "pieces of this run")
        except DeadlineError:
            if not (fetched and is_short and is_ending):
                raise
        return fetched

    def _read(self, count: int, seconds: float) -> Batch:
        if count != self._read_size:
            self._batches.close()
            self._batches = self._client.batches(TABLE, count, prefetch=0)
            self._read_size = count
        batch = self._batches.next(timeout=seconds)
        self._batches.acknowledge()
        return batch

    def is_exhausted(self) -> bool:
        return self._is_exhausted

    def accept(self, batch: RankBatch | None) -> bool:
        """Masks out the pieces that were trained on before, and returns whether any is new."""
        by_rank = self._ranks.all_gather(batch.pieces if batch else [])
        pieces = [Piece(*piece) for rank_pieces in by_rank for piece in rank_pieces]
        are_new = self._counters.coverage.are_new(pieces)
        self._new_pieces = [piece for piece, is_new in zip(pieces, are_new, strict=True) if is_new]
        if batch and (real := batch.trajectories.real) is not None:
            first = sum(map(len, by_rank[: self._ranks.rank]))
            own_are_new = are_new[first : first + len(batch.pieces)]
            batch.steps = sum(
                piece.steps for piece in itertools.compress(batch.pieces, own_are_new)
            )
            if not all(own_are_new):
                real &= torch.tensor(own_are_new, device=real.device)[:, None]
        return any(piece.steps for piece in self._new_pieces)

    def acknowledge(self, batch: RankBatch | None) -> None:
        self._counters.coverage.add(self._new_pieces)
        for piece in self._new_pieces:
            if not piece.steps:
                self._note_damage(piece)

    def _note_damage(self, marker: Piece) -> None:
        """Counts a damaged episode, and raises once too large a share of the data is lost."""
        counters = self._counters
        size = self._dataset_size
        counters.damaged_episodes += 1
        counters.damaged_steps += marker.pieces
        # Damage may happen to come first, so it is weighed against the epochs that have begun.
        epoch = marker.order // (size.episodes - size.held_out)
        read = counters.steps + counters.damaged_steps
        total = max(read, min((epoch + 1) * size.steps, read + _STEPS_TO_JUDGE_DAMAGE))
        if counters.damaged_steps <= self._config.max_lost * total:
            return
        number = episode_of(marker.order, size, self._spec.seed)
        reason = "A feeder cannot read it, though the learner can."
        try:
            open_dataset(self._config).read(number, self._spec.spaces)
        except CorruptError as error:
            reason = str(error)
        raise HeadraceError(
            f"Over {self._config.max_lost:.0%} of the steps of {self._config.path} are in damaged "
            f"episodes, such as episode {number}: {reason} Mend the dataset, or to train on the "
            "rest, raise dataset.max_lost."
        )

    def why_over(self) -> str:
        if reason := super().why_over():
            return reason
        if not self._epochs:
            return "the held-out loss stopped falling" if self._counters.plateau.is_final else ""
        if next(self._counters.coverage.missing(self._orders), None) is not None:
            return ""
        if not self._counters.steps:
            raise HeadraceError("Every episode of the dataset is damaged. Check dataset.path.")
        if self._epochs > 1:
            return f"finished {self._epochs:,} epochs"
        return "reached the end of the data"

    def close(self) -> None:
        if self._dispatcher:
            self._dispatcher.close()
        super().close()


class HeldOutLoss(Callback):
    """This callback measures the loss on held-out episodes.

    Unless `dataset.epochs` is set, it goes back to the best weights whenever that loss has stopped
    falling. The run then goes on from those at a lower rate, or ends with them.
    """

    def __init__(self, state: RankState, config: DatasetConfig, source: Source) -> None:
        size = state.job.spec.dataset
        assert size
        self._state = state
        algorithm = state.job.algorithm
        self._period = config.evaluate_updates or max(
            math.ceil(_MINIBATCHES_PER_MEASUREMENT / algorithm.minibatches / algorithm.epochs),
            4
            * size.steps
            * size.held_out
            // size.episodes
            // algorithm.batch_steps
            // algorithm.epochs,
        )
        self._follows_loss = not _epochs_of(state)
        (self._model,) = state.models.by_policy.values()
        self._best_weights: dict[str, Any] | None = None
        self._source = source
        self._dataset = open_dataset(config)
        episodes = split(size)[1]
        self._episodes = episodes[state.ranks.rank :: state.ranks.size].tolist()
        self._measured_at = state.counters.updates

    def after_update(self, metrics: Metrics) -> None:
        if self._state.counters.updates % self._period == 0 or self._source.why_over():
            self._measure_all()

    def finish(self) -> None:
        """Measures once more, since a dataset's last batch may have brought no update."""
        if self._state.counters.updates != self._measured_at:
            self._measure_all()

    def _measure_all(self) -> None:
        counters = self._state.counters
        sums = sum((self._measure(episode) for episode in list(self._episodes)), np.zeros(2))
        loss, steps = np.sum(self._state.ranks.all_gather(sums.tolist()), 0).tolist()
        counters.held_out_loss = loss / steps if steps else None
        self._measured_at = counters.updates
        if self._follows_loss:
            self._follow(counters.held_out_loss)

    def _follow(self, loss: float | None) -> None:
        counters = self._state.counters
        plateau = counters.plateau
        agent = self._model.agent
        if loss is None:
            raise HeadraceError(
                "No held-out episode gives a loss, which would tell when to stop. Set "
                "dataset.epochs, or raise dataset.held_out."
            )
        has_stopped = plateau.note(loss)
        if loss == plateau.lowest:
            self._best_weights = copy.deepcopy(agent.state_dict())
        elif has_stopped and self._best_weights:  # a resumed run may have none yet
            agent.load_state_dict(self._best_weights)
            counters.held_out_loss = plateau.lowest

    def _measure(self, number: int) -> Array:
        """Returns the sum of an episode's losses, and their count."""
        job = self._state.job
        model = self._model
        sums = np.zeros(2)
        try:
            pieces = cut(self._dataset.read(number, job.spec.spaces), job.spec, 0, "")
        except CorruptError as error:
            log.warning("Skipping the damaged held-out episode %d: %s", number, error)
            self._episodes.remove(number)
            return sums
        while group := list(itertools.islice(pieces, job.trajectories)):
            batch = self._as_batch(group)
            context = model.context_for(batch, self._state.counters)
            with evaluating(model.agent):
                losses = model.agent.held_out_loss(batch, context)
            if losses is not None:
                sums += (losses[batch.real].sum().item(), len(losses[batch.real]))
        return sums

    def _as_batch(self, pieces: list[Arrays]) -> Trajectories:
        spec = self._state.job.spec
        arrays = {}
        for name, field in trajectory_fields(spec, {}).items():
            parts = [piece[name] for piece in pieces]
            arrays[name] = np.stack(parts) if field.rows else np.concatenate(parts)
        return to_device(arrays, spec, self._state.models.device)
