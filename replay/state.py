"""A replay server's tables, weights and heartbeats, and the statistics made from them."""

import math
import random
import time
from collections.abc import Callable, Iterator

from ..core.errors import RefusedError, suggest
from ..core.machine import resident_bytes
from ..core.protocol import FINISHED, SILENT_SECONDS, fill_ratio
from ..core.signature import check_name
from ..core.vitals import Reading
from ..proto import replay_pb2 as pb
from .config import ReplayConfig
from .exchange import Exchange
from .ledger import DROP_REASONS, Ledger
from .table import Table
from .weights import DownloadLimiter, WeightStore

_SMOOTHING_SECONDS = 5.0
_HEARTBEAT_EXPIRY_SECONDS = 120.0
_MAX_HEARTBEAT_BYTES = 2048

_TABLE_METRICS = {
    "accepted_total": "Trajectories accepted.",
    "delivered_total": "Trajectories acknowledged by a reader.",
    "queued": "Trajectories waiting.",
    "out_with_readers": "Trajectories sent and not yet acknowledged.",
    "used_bytes": "Bytes that count against the budget.",
    "max_bytes": "The table's budget in bytes.",
}


class State:
    def __init__(self, config: ReplayConfig) -> None:
        self.exchanges = {
            name: Exchange(
                Table(name, table, Ledger(config.max_producers), time.monotonic, random.Random()),
                config,
            )
            for name, table in config.all_tables.items()
        }
        self.weights = WeightStore(config.max_weights_bytes)
        self.download_limiter = DownloadLimiter(
            lambda: any(exchange.is_congested for exchange in self.exchanges.values()),
            lambda: sum(exchange.bytes_received for exchange in self.exchanges.values()),
        )
        self.heartbeats = Heartbeats(config.max_producers, time.monotonic)
        self.busy = _BusyMeter()
        self.tickets = 0

    @property
    def is_finished(self) -> bool:
        return self.weights.newest is not None and FINISHED in self.weights.newest.header.metadata

    def exchange(self, table: str) -> Exchange:
        if table not in self.exchanges:
            name = table[:128]
            raise RefusedError(
                f"The server has no table {name!r}. {suggest(name, self.exchanges)} "
                "To train, start it with the run's own settings."
            )
        return self.exchanges[table]

    def note_new_weights(self) -> None:
        for exchange in self.exchanges.values():
            exchange.table.weights_version = self.weights.version
            exchange.schedule()

    def stats(
        self, by_producer: bool = False, with_heartbeats: bool = False
    ) -> pb.GetStatsResponse:
        return pb.GetStatsResponse(
            tables={name: _table_stats(e.table, by_producer) for name, e in self.exchanges.items()},
            weights_version=self.weights.version,
            heartbeats=self.heartbeats.recent() if with_heartbeats else (),
            busy_share=self.busy.share,
            memory_bytes=resident_bytes(),
            is_finished=self.is_finished,
        )


class _BusyMeter:
    """Measures the fraction of time that the event loop is busy, smoothed over a few seconds."""

    def __init__(self) -> None:
        self.share = 0.0
        self._time = time.monotonic()
        self._cpu = time.thread_time()

    def note_tick(self, asked_seconds: float) -> None:
        """Counts a late tick as work too, since under a CPU quota a full loop uses little CPU."""
        now = time.monotonic()
        cpu = time.thread_time()
        passed = now - self._time
        latest = min(1.0, max(cpu - self._cpu, passed - asked_seconds) / passed)
        self.share += (latest - self.share) * min(1.0, passed / _SMOOTHING_SECONDS)
        self._time = now
        self._cpu = cpu


class Heartbeats:
    """The last heartbeats. Each role has its own `limit`, so actors cannot push out a rank."""

    def __init__(self, limit: int, clock: Callable[[], float]) -> None:
        self._limit = limit
        self._clock = clock
        self._by_role: dict[bool, dict[str, tuple[float, bytes]]] = {False: {}, True: {}}

    def record(self, beat: pb.Heartbeat) -> None:
        check_name("A heartbeat's name", beat.name)
        if beat.ByteSize() > _MAX_HEARTBEAT_BYTES:
            raise RefusedError(f"A heartbeat may be {_MAX_HEARTBEAT_BYTES:,} bytes at most.")
        if not all(map(math.isfinite, beat.values.values())):
            raise RefusedError("A heartbeat's values must be finite.")
        known = self._by_role[beat.is_rank]
        known.pop(beat.name, None)  # reinsert, to keep the dict in order of age
        if not beat.is_leaving:
            known[beat.name] = (self._clock(), beat.SerializeToString())
        if len(known) > self._limit:
            del known[next(iter(known))]

    def recent(self) -> list[pb.Heartbeat]:
        beats = []
        now = self._clock()
        for known in self._by_role.values():
            for received_at, data in known.values():
                if now - received_at < _HEARTBEAT_EXPIRY_SECONDS:
                    beats.append(pb.Heartbeat.FromString(data))
                    beats[-1].age_seconds = now - received_at
        return beats

    def count_actors(self) -> tuple[int, int]:
        """Returns the numbers of active and of silent actors."""
        ages = [self._clock() - received_at for received_at, _ in self._by_role[False].values()]
        active = sum(age < SILENT_SECONDS for age in ages)
        return active, sum(age < _HEARTBEAT_EXPIRY_SECONDS for age in ages) - active


def _table_stats(table: Table, by_producer: bool) -> pb.TableStats:
    total = table.ledger.total()
    accounts = table.ledger.accounts() if by_producer else {}
    return pb.TableStats(
        accepted=total.accepted,
        delivered=total.delivered,
        queued=table.queued.items,
        out_with_readers=table.leased.items,
        dropped=total.dropped,
        queued_bytes=table.queued.bytes,
        queued_steps=table.queued.steps,
        used_bytes=table.used.bytes,
        used_steps=table.used.steps,
        used_items=table.used.items,
        max_bytes=table.config.max_bytes,
        max_steps=table.max_steps or 0,
        max_items=table.config.max_items or 0,
        sampled=table.ledger.sampled,
        refused=table.ledger.refused,
        producers={
            name: pb.ProducerStats(accepted=a.accepted, delivered=a.delivered, dropped=a.dropped)
            for name, a in accounts.items()
        },
    )


def readings(state: State) -> Iterator[Reading]:
    for name, table in state.stats().tables.items():
        labels = {"table": name}
        for metric, meaning in _TABLE_METRICS.items():
            value = getattr(table, metric.removesuffix("_total"))
            yield Reading(f"headrace_table_{metric}", meaning, value, labels)
        meaning = "The used fraction of the table's tightest bound."
        yield Reading("headrace_table_fill_ratio", meaning, fill_ratio(table), labels)
        for reason in DROP_REASONS:  # report zeros too, or `rate` misses the first drops
            dropped = table.dropped.get(reason, 0)
            both = labels | {"reason": reason}
            yield Reading("headrace_table_dropped_total", "Trajectories dropped.", dropped, both)
    for kind, count in zip(("active", "silent"), state.heartbeats.count_actors(), strict=True):
        yield Reading("headrace_actors", "Actors, by heartbeat state.", count, {"state": kind})
    yield Reading("headrace_run_finished", "1 if the weights are final.", state.is_finished)
