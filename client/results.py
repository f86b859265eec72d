"""The types that the SDK's calls return."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..proto import replay_pb2 as pb


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch:
    """Trajectories stacked along a new first axis. Each array has one entry per trajectory."""

    data: dict[str, NDArray[Any]]
    """The arrays by field name, shaped (batch, time, ...) and padded with zeros in time."""
    lengths: dict[str, NDArray[np.int64]]
    """The number of real rows in each trajectory, by field name."""
    steps: NDArray[np.int64]
    policy_versions: NDArray[np.int64]
    keys: NDArray[np.int64]
    """The trajectories' ids, to pass to `update_priorities`."""
    priorities: NDArray[np.float64]
    probabilities: NDArray[np.float64]
    """The probability of each draw, within its shard."""
    table_sizes: NDArray[np.int64]
    """The number of trajectories that each was drawn from, within its shard."""
    redelivered: NDArray[np.bool_]
    """This is true for a trajectory that an earlier reader got and never acknowledged."""

    def __len__(self) -> int:
        return len(self.keys)


@dataclass(frozen=True, kw_only=True)
class Weights:
    version: int
    data: bytes = field(repr=False)
    metadata: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class WriterStats:
    accepted: int
    """The trajectories that a server acknowledged, including those that it then dropped."""
    pending: int
    """The trajectories that were put and are not yet acknowledged."""
    in_doubt: int = 0
    """The pending ones that a broken shard may have accepted. They will soon go to another."""
    dropped: dict[str, int]
    """The trajectories that were dropped, by reason, as of the server's last answer."""
    refused: dict[str, int]
    """The trajectories that raised an error and were never accepted, by reason."""
    waiting_for: str
    """The reason why the pending ones wait. It is empty while any shard is taking them."""


@dataclass(frozen=True, kw_only=True)
class ProducerStats:
    accepted: int
    delivered: int
    dropped: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class TableStats:
    """A table's sums over shards: accepted = delivered + queued + out_with_readers + dropped."""

    accepted: int
    delivered: int
    queued: int
    out_with_readers: int
    dropped: dict[str, int]
    refused: dict[str, int]
    sampled: int
    """The acknowledged draws, which exceed `delivered` if items are sampled several times."""
    queued_bytes: int
    queued_steps: int
    used_bytes: int
    """The bytes that count against `max_bytes`: queued, with readers, or granted to writers."""
    used_steps: int
    used_items: int
    max_bytes: int
    max_steps: int | None
    max_items: int | None
    producers: dict[str, ProducerStats]
    shards: int
    """The number of shards that answered."""


def sum_counts(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for count in counts:
        total.update(dict(count))
    return dict(total)


def sum_tables(responses: Iterable[pb.GetStatsResponse]) -> dict[str, TableStats]:
    tables = defaultdict(list)
    for response in responses:
        for name, table in response.tables.items():
            tables[name].append(table)
    return {name: _sum_table(shards) for name, shards in sorted(tables.items())}


def _sum_table(shards: Sequence[pb.TableStats]) -> TableStats:
    producers = defaultdict(list)
    for shard in shards:
        for name, account in shard.producers.items():
            producers[name].append(account)
    totals: dict[str, Any] = {
        name: sum(getattr(shard, name) for shard in shards)
        for name, column in pb.TableStats.DESCRIPTOR.fields_by_name.items()
        if column.message_type is None
    }
    for bound in ("max_steps", "max_items"):
        if not all(getattr(shard, bound) for shard in shards):
            totals[bound] = None
    return TableStats(
        **totals,
        dropped=sum_counts(shard.dropped for shard in shards),
        refused=sum_counts(shard.refused for shard in shards),
        producers={
            name: ProducerStats(
                accepted=sum(account.accepted for account in accounts),
                delivered=sum(account.delivered for account in accounts),
                dropped=sum_counts(account.dropped for account in accounts),
            )
            for name, accounts in producers.items()
        },
        shards=len(shards),
    )
