"""Saves a server's state to disk and restores it. docs/replay.md gives the file format."""

import asyncio
import fcntl
import json
import logging
import math
import struct
import time
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ..core.errors import ConfigError, CorruptError, HeadraceError
from ..core.files import flush_to_disk, write_in_slices
from ..core.protocol import CHUNK_BYTES
from ..core.signature import Field
from ..core.stopping import POLL_SECONDS, Stop, saving
from ..proto import replay_pb2 as pb
from .exchange import Exchange
from .ledger import DELIVERED, Item, WriterAccount
from .state import State
from .table import Table
from .weights import Version

log = logging.getLogger(__name__)

_VERSION = 1
_CHECKSUM = struct.Struct("<I")
_MAGIC = b"HEADRACE"
_PREAMBLE = struct.Struct("<8sIQ")  # magic, version, length of the JSON header
# key, size, steps, policy version, priority, age, acknowledged draws, redelivered, author, outcome
_ITEM = struct.Struct("<QQIQddQ?IB")
_OUTCOMES = ("", DELIVERED, "evicted", "age", "lag", "corrupt")
# A restore skips this many keys, since readers may hold keys issued after the snapshot.
_KEYS_SKIPPED = 1 << 36

_SNAPSHOTS_KEPT = 2
_RECENT_FACTOR = 10
"""A snapshot counts as recent for this many times as long as it took to write."""
# The event loop gathers this much at a time, and a thread writes it.
_SLICE_BYTES = 2_000_000
_SLICE_PIECES = 2_000


def dump(state: State) -> Iterator[bytes]:
    """Yields the file without its checksum, in pieces. The server may work between them.

    The snapshot describes the moment of the first piece. An item that leaves the table before it is
    written is recorded by its outcome alone, so the snapshot keeps no payload alive.
    """
    tables = [_TableDump(exchange) for exchange in state.exchanges.values()]
    weights = state.weights.newest
    chunks = list(weights.chunks) if weights else []
    header = {
        "saved_at": time.time(),
        "tickets": state.tickets,
        "weights": weights.header.SerializeToString().hex() if weights else None,
        "tables": [table.header for table in tables],
    }
    text = json.dumps(header).encode()
    yield _PREAMBLE.pack(_MAGIC, _VERSION, len(text)) + text
    yield from chunks
    for table in tables:
        yield from table.records()


class _TableDump:
    def __init__(self, exchange: Exchange) -> None:
        table = exchange.table
        self._items = deque(table.items.values())
        self._now = table.clock()
        # An item refers to its author by index: first the writers that may reconnect, then the
        # producers, which stand in for writers that have closed.
        self._writers = {author: n for n, author in enumerate(exchange.authors.values())}
        producers = (table.ledger.former, *table.ledger.producers.values())
        self._producers = {p: n for n, p in enumerate(producers, start=len(self._writers))}
        self.header = {
            "name": table.name,
            "items": len(self._items),
            "signature": table.signature,
            "next_key": table.next_key,
            "inserts": table.limiter.inserts,
            "sampled": table.ledger.sampled,
            "refused": table.ledger.refused,
            "writers": [
                [writer_id, a.producer.name, a.accepted, a.dropped]
                for writer_id, a in exchange.authors.items()
            ],
            "producers": [
                [p.name, p.account.accepted, p.account.delivered, p.account.dropped]
                for p in producers
            ],
        }

    def records(self) -> Iterator[bytes]:
        former = len(self._writers)
        while self._items:
            item = self._items.popleft()
            author = self._writers.get(item.author)
            if author is None:
                author = self._producers.get(item.author.producer, former)
            chunks = (
                () if item.outcome else tuple(map(bytes, item.chunks))
            )  # copy: slots are reused
            yield _ITEM.pack(
                *(item.key, item.size if chunks else 0, item.steps, item.policy_version),
                *(item.priority, self._now - item.inserted_at, item.draws - item.leases),
                *(item.redelivered or item.leases > 0, author, _OUTCOMES.index(item.outcome)),
            )
            yield from chunks


def _verify(path: Path) -> None:
    with path.open("rb") as file:
        preamble = file.read(_PREAMBLE.size)
        left = path.stat().st_size - _PREAMBLE.size - _CHECKSUM.size
        if left < 0 or not preamble.startswith(_MAGIC):
            raise CorruptError("it is not a snapshot, or is cut short")
        checksum = zlib.crc32(preamble)
        for chunk in _read_chunks(file, left):
            checksum = zlib.crc32(chunk, checksum)
        if file.read() != _CHECKSUM.pack(checksum):
            raise CorruptError("it does not match its checksum")
    if (version := _PREAMBLE.unpack(preamble)[1]) > _VERSION:
        raise ConfigError(
            f"{path} has format {version}, and this release reads up to {_VERSION}. "
            "Upgrade Headrace, or change replay.snapshot_dir."
        )


def load(path: Path, state: State) -> None:
    """Fills a new `state` from a verified file, one item at a time."""
    with path.open("rb") as file:
        header = json.loads(file.read(_PREAMBLE.unpack(file.read(_PREAMBLE.size))[2]))
        state.tickets = header["tickets"]
        if header["weights"] is not None:
            weights = pb.WeightsHeader.FromString(bytes.fromhex(header["weights"]))
            state.weights.install(Version(weights, [*_read_chunks(file, weights.size)] or [b""]))
        downtime = max(0.0, time.time() - header["saved_at"])
        for saved in header["tables"]:
            if saved["name"] in state.exchanges:
                _load_table(file, saved, state.exchanges[saved["name"]], downtime)
            elif saved["items"]:
                raise ConfigError(
                    f"{path} holds {saved['items']:,} trajectories of table {saved['name']!r}, "
                    "which is not configured. Add the table, or change replay.snapshot_dir."
                )
    state.note_new_weights()


def _load_table(file: BinaryIO, saved: dict[str, Any], exchange: Exchange, downtime: float) -> None:
    table = exchange.table
    ledger = table.ledger
    if saved["signature"]:
        table.signature = tuple(Field(n, t, tuple(shape)) for n, t, shape in saved["signature"])
    table.next_key = saved["next_key"] + _KEYS_SKIPPED
    # Draws that were never acknowledged are undone, so only the acknowledged ones count.
    table.limiter.inserts = saved["inserts"]
    table.limiter.samples = saved["sampled"]
    ledger.sampled = saved["sampled"]
    ledger.refused = Counter(saved["refused"])
    producers = {}
    for name, accepted, delivered, dropped in saved["producers"]:
        producer = producers[name] = ledger.producer(name)
        producer.account.accepted += accepted
        producer.account.delivered += delivered
        producer.account.dropped.update(dropped)
    for writer_id, name, accepted, dropped in saved["writers"]:
        exchange.authors[writer_id] = WriterAccount(producers[name], accepted, dropped)
    authors = [*exchange.authors.values(), *map(WriterAccount, producers.values())]

    then = table.clock() - downtime
    evicted_before = ledger.total().dropped["evicted"]
    for _ in range(saved["items"]):
        record = _ITEM.unpack(file.read(_ITEM.size))
        key, size, steps, version, priority, age, draws, redelivered, author, outcome = record
        item = Item(authors[author], size, steps, version, priority)
        item.key = key
        item.inserted_at = then - age
        item.draws = draws
        item.redelivered = redelivered
        if outcome:
            _count_departed(table, item, _OUTCOMES[outcome])
        else:
            item.chunks = tuple(_read_chunks(file, size))
            _restore_item(table, item, saved["items"])
    if evicted := ledger.total().dropped["evicted"] - evicted_before:
        log.warning("Restoring table %r: %d trajectories count as evicted.", table.name, evicted)


def _count_departed(table: Table, item: Item, outcome: str) -> None:
    table.ledger.record_outcome(item.author, outcome)
    if outcome == DELIVERED:
        table.ledger.sampled += 1
        table.limiter.samples += 1


def _restore_item(table: Table, item: Item, saved_count: int) -> None:
    limit = table.config.sample_limit
    if limit and item.draws >= limit:  # the limit is lower than when it was saved
        table.ledger.record_outcome(item.author, DELIVERED)
    elif (bound := table.exceeded(table.used, item)) and not table.config.evicts:
        raise ConfigError(
            f"The snapshot has {saved_count:,} trajectories for table {table.name!r}, and only "
            f"{table.used.items:,} fit. Raise its {bound}, or change replay.snapshot_dir."
        )
    else:
        table.restore(item)


def _read_chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    for start in range(0, size, CHUNK_BYTES):
        yield file.read(min(CHUNK_BYTES, size - start))


class Snapshots:
    """A locked folder of snapshots. One is written at a time, and the last two are kept."""

    def __init__(self, folder: Path, state: State) -> None:
        self._folder = folder
        self._state = state
        self._writing: asyncio.Task[None] | None = None
        self._last_tried = time.monotonic()
        self._recent_until = -math.inf
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            why = "another server uses it" if isinstance(error, BlockingIOError) else error.strerror
            raise ConfigError(
                f"Cannot keep snapshots in {folder}: {why}. Change replay.snapshot_dir."
            ) from None

    def _files(self, suffix: str = "") -> list[Path]:
        return sorted(self._folder.glob(f"{'[0-9]' * 10}.snapshot{suffix}"))

    def restore(self) -> None:
        files = self._files()
        damaged = []
        for path in reversed(files):
            try:
                _verify(path)
            except (CorruptError, OSError) as error:
                log.warning("Snapshot %s is damaged: %s.", path, error)
                damaged.append(path)
                continue
            load(path, self._state)
            log.info("Restored %s.", path)
            for bad in damaged:  # renamed, so that it never displaces a good snapshot
                bad.rename(bad.with_name(f"{bad.name}.damaged"))
            return
        if files:
            raise HeadraceError(
                f"Every snapshot in {self._folder} is damaged. Move them away to start empty."
            )

    async def save_every(self, seconds: float, stop: Stop) -> None:
        """Saves whenever there has been no snapshot for `seconds`, until the request to stop."""
        while not stop:
            await asyncio.sleep(min(seconds, POLL_SECONDS))
            if time.monotonic() >= self._last_tried + seconds and not stop:
                await asyncio.wait([self._begin()])

    async def save_unless_recent(self, seconds: float) -> bool:
        """Returns false if the snapshot takes over `seconds`. Writing continues even then."""
        if time.monotonic() < self._recent_until:
            return True
        done, _ = await asyncio.wait([writing := self._begin()], timeout=seconds)
        if done:
            writing.result()
        return bool(done)

    async def save_last(self) -> None:
        if self._writing:
            await asyncio.wait([self._writing])
        await self._save()

    def _begin(self) -> asyncio.Task[None]:
        """Returns the task that is writing a snapshot, and starts one if there is none."""
        if not self._writing or self._writing.done():
            self._writing = asyncio.create_task(self._save())
            self._writing.add_done_callback(_log_failure)
        return self._writing

    async def _save(self) -> None:
        started = time.monotonic()
        number = max((int(path.name[:10]) for path in self._files("*")), default=0) + 1
        partial = self._folder / "snapshot.partial"
        try:
            with saving(f"the snapshot in {self._folder}"):
                with partial.open("wb") as file:
                    pieces = dump(self._state)
                    checksum = 0
                    while gathered := _gather(pieces):
                        checksum = await asyncio.to_thread(_write, file, gathered, checksum)
                    file.write(_CHECKSUM.pack(checksum))
                await asyncio.to_thread(self._finish, partial, number)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise HeadraceError(
                f"Cannot write a snapshot in {self._folder}: {error.strerror}. "
                "Earlier ones are untouched."
            ) from None
        finally:
            self._last_tried = now = time.monotonic()
        self._recent_until = now + _RECENT_FACTOR * (now - started)

    def _finish(self, partial: Path, number: int) -> None:
        flush_to_disk(partial)
        partial.rename(self._folder / f"{number:010}.snapshot")
        flush_to_disk(self._folder)  # before any predecessor is removed
        for old in self._files()[:-_SNAPSHOTS_KEPT]:
            old.unlink()


def _log_failure(writing: asyncio.Task[None]) -> None:
    if not writing.cancelled() and (error := writing.exception()):
        log.error("%s", error)


def _gather(pieces: Iterator[bytes]) -> list[bytes]:
    gathered = []
    size = 0
    for piece in pieces:
        gathered.append(piece)
        size += len(piece)
        if size >= _SLICE_BYTES or len(gathered) >= _SLICE_PIECES:
            break
    return gathered


def _write(file: BinaryIO, pieces: list[bytes], checksum: int) -> int:
    data = b"".join(pieces)
    write_in_slices(file, data)
    return zlib.crc32(data, checksum)
