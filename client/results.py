"""What the SDK's calls return."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..proto import replay_pb2 as pb


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch:
    """Trajectories stacked along a new first axis. The other arrays have one entry for each."""

    data: dict[str, NDArray[Any]]
    """By field: (batch, time, ...). Shorter trajectories are padded with zeros."""
    lengths: dict[str, NDArray[np.int64]]
    """By field: how many rows are not padding."""
    steps: NDArray[np.int64]
    policy_versions: NDArray[np.int64]
    keys: NDArray[np.int64]
    """For `update_priorities`."""
    priorities: NDArray[np.float64]
    probabilities: NDArray[np.float64]
    """The chance of each draw, within its shard."""
    table_sizes: NDArray[np.int64]
    """How many trajectories its shard drew from."""
    redelivered: NDArray[np.bool_]
    """It was sent to a reader before and came back unacknowledged."""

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
    """Acknowledged by a server. Includes those that it dropped afterwards."""
    pending: int
    """Put, and not yet acknowledged."""
    in_doubt: int = 0
    """Of those, how many a broken shard may have accepted. They will soon go to another."""
    dropped: dict[str, int]
    """By reason, as of the server's last answer."""
    refused: dict[str, int]
    """By reason. Each of these raised an error and was never accepted."""
    waiting_for: str
    """What holds the pending ones up, in words. Empty while any shard is taking them."""


@dataclass(frozen=True, kw_only=True)
class ProducerStats:
    accepted: int
    delivered: int
    dropped: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class TableStats:
    """Summed over shards. accepted = delivered + queued + out_with_readers + all of dropped."""

    accepted: int
    delivered: int
    queued: int
    out_with_readers: int
    dropped: dict[str, int]
    refused: dict[str, int]
    sampled: int
    """Acknowledged draws. More than `delivered` where a trajectory is sampled several times."""
    queued_bytes: int
    queued_steps: int
    used_bytes: int
    """What counts against `max_bytes`: queued, out with readers, and granted to writers."""
    used_steps: int
    used_items: int
    max_bytes: int
    max_steps: int | None
    max_items: int | None
    producers: dict[str, ProducerStats]
    shards: int
    """How many shards answered."""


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
