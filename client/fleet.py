"""Internal: sends heartbeats to the replay servers, and reads a whole run's status from them."""

import contextlib
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..core.errors import HeadraceError
from ..core.machine import CpuLoad, resident_bytes
from ..core.protocol import SILENT_SECONDS
from ..proto import replay_pb2 as pb
from .blocking import Client
from .deadline import Deadline, run
from .results import TableStats, sum_tables

_PERIOD_SECONDS = 2.0
_LEAVE_SECONDS = 1.0

_Values = Mapping[str, float | None]


@dataclass(frozen=True)
class Member:
    """An actor or a learner rank, as its last heartbeat describes it."""

    name: str
    age_seconds: float
    values: Mapping[str, float]
    warnings: Mapping[str, str]

    @property
    def is_silent(self) -> bool:
        return self.age_seconds >= SILENT_SECONDS


@dataclass(frozen=True)
class ShardView:
    busy_share: float
    memory_bytes: int
    used_bytes: int


@dataclass(frozen=True)
class Fleet:
    """The status of a run's tables, shards, actors and learner ranks."""

    tables: dict[str, TableStats]
    shards: dict[str, ShardView | None]
    """The shards by address. The value is None for one that did not answer."""
    actors: list[Member]
    ranks: list[Member]
    is_finished: bool = False


def fetch_status(client: Client, seconds: float, by_producer: bool = False) -> Fleet:
    shards = client.connection.shards
    request = pb.GetStatsRequest(by_producer=by_producer, with_heartbeats=True)
    answers = run(shards.call_all(lambda s: s.stub.GetStats, request, Deadline(seconds), "stats"))
    views: dict[str, ShardView | None] = {shard.address: None for shard in shards.known}
    beats = list[pb.Heartbeat]()
    for shard, answer in answers.items():
        used = sum(table.used_bytes for table in answer.tables.values())
        views[shard.address] = ShardView(answer.busy_share, answer.memory_bytes, used)
        beats += answer.heartbeats
    members: dict[bool, dict[str, Member]] = {False: {}, True: {}}
    for beat in sorted(beats, key=lambda beat: -beat.age_seconds):  # the newest one wins
        member = Member(beat.name, beat.age_seconds, dict(beat.values), dict(beat.warnings))
        members[beat.is_rank][beat.name] = member
    return Fleet(
        tables=sum_tables(answers.values()),
        shards=views,
        actors=sorted(members[False].values(), key=lambda actor: actor.name),
        ranks=sorted(members[True].values(), key=lambda rank: rank.values.get("rank", 0)),
        is_finished=max(answers.values(), key=lambda a: a.weights_version).is_finished,
    )


def request_snapshots(client: Client, seconds: float) -> bool:
    """Asks every shard for a recent snapshot. Returns true if all that answer now have one."""
    shards = client.connection.shards
    request = pb.SaveSnapshotRequest()
    call = shards.call_all(lambda s: s.stub.SaveSnapshot, request, Deadline(seconds), "a snapshot")
    return all(response.is_saved for response in run(call).values())


def draw_consecutive_ticket(client: Client, seconds: float) -> int:
    """Returns the first shard's next ticket. `Client.draw_ticket` leaves gaps on several shards."""
    shards = client.connection.shards
    deadline = Deadline(seconds)
    request = pb.DrawTicketRequest()
    answers = run(shards.call_all(lambda s: s.stub.DrawTicket, request, deadline, "a ticket"))
    if (first := shards.known[0]) not in answers:
        raise deadline.error(f"a ticket from {first.address}")
    return answers[first].ticket


def send_heartbeat(
    client: Client,
    name: str,
    is_rank: bool,
    values: Mapping[str, float] | None,
    warnings: Mapping[str, str],
    seconds: float,
) -> None:
    """Sends a heartbeat to every shard. With no `values`, it says that the sender is leaving."""
    beat = pb.Heartbeat(
        name=name, is_rank=is_rank, values=values, warnings=warnings, is_leaving=values is None
    )
    shards = client.connection.shards
    awaited = "a server to hear a heartbeat"
    run(shards.call_all(lambda s: s.stub.SendHeartbeat, beat, Deadline(seconds), awaited))


class HeartbeatSender:
    """Sends a process's heartbeats from a background thread, until it is closed."""

    def __init__(
        self,
        client: Client,
        name: str,
        values: Callable[[], _Values],
        warnings: Callable[[], Mapping[str, str]] = dict,
        is_rank: bool = False,
    ) -> None:
        self.is_acknowledged = False
        self._client = client
        self._name = name
        self._is_rank = is_rank
        self._values = values
        self._warnings = warnings
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        load = CpuLoad()
        while True:
            values = {**self._values(), **load.recent(), "memory_bytes": resident_bytes()}
            known = {k: v for k, v in values.items() if v is not None and math.isfinite(v)}
            self.is_acknowledged = self._send(known, 2 * _PERIOD_SECONDS)
            if self._closed.wait(_PERIOD_SECONDS):
                break
        self._send(None, _LEAVE_SECONDS)

    def _send(self, values: dict[str, float] | None, seconds: float) -> bool:
        with contextlib.suppress(HeadraceError):  # the main thread reports an unreachable server
            send_heartbeat(
                self._client, self._name, self._is_rank, values, self._warnings(), seconds
            )
            return True
        return False

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_LEAVE_SECONDS)
