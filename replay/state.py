"""Everything that one replay server holds."""

import random
import time

from ..core.errors import RefusedError
from ..core.machine import resident_bytes
from ..core.metadata import FINISHED
from ..core.suggest import suggest
from ..proto import replay_pb2 as pb
from .busy import BusyMeter
from .config import ReplayConfig
from .exchange import Exchange
from .heartbeats import Heartbeats
from .ledger import Ledger
from .table import Table
from .turns import Turns
from .weights import WeightStore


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
        self.download_turns = Turns(
            lambda: any(exchange.is_crowded for exchange in self.exchanges.values()),
            lambda: sum(exchange.bytes_received for exchange in self.exchanges.values()),
        )
        self.heartbeats = Heartbeats(config.max_producers, time.monotonic)
        self.busy = BusyMeter()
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
            exchange.pump()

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


def _table_stats(table: Table, by_producer: bool) -> pb.TableStats:
    total = table.ledger.total()
    accounts = table.ledger.accounts() if by_producer else {}
    return pb.TableStats(
        accepted=total.accepted,
        delivered=total.delivered,
        queued=table.queued.items,
        out_with_readers=table.out.items,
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
