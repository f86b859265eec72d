"""Schedules a table's streams in round-robin order: credit for writers, batches for readers."""

import logging
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence

from ..core.errors import HeadraceError, RefusedError
from ..core.protocol import CHUNK_BYTES
from ..core.signature import check_name
from ..proto import replay_pb2 as pb
from .config import ReplayConfig
from .deadlock import DeadlockCheck, why_batch_never_fits, why_reader_waits, why_writer_waits
from .ledger import WriterAccount
from .streams import MAX_LEASES, ReaderStream, WriterStream, check_signature
from .table import Table, Verdict

log = logging.getLogger(__name__)

_LAG_WARNING_SECONDS = 60
_ITEMS_PER_TURN = 128
_CONGESTION_WRITERS = 32
_CONGESTION_SECONDS = 1.0


class AbortedError(HeadraceError):
    """The server ended a stream, and the client may open another."""


class Exchange:
    """The scheduler of one table. It is synchronous, and wakes a stream that has news."""

    def __init__(self, table: Table, config: ReplayConfig) -> None:
        self.table = table
        self.authors: OrderedDict[str, WriterAccount] = OrderedDict()
        """The writers that may reconnect, by id. The most recently seen is at the end."""
        self._config = config
        self._writers: dict[str, WriterStream] = {}
        self._readers: dict[str, ReaderStream] = {}
        self._writer_queue: deque[WriterStream] = deque()
        self._reader_queue: deque[ReaderStream] = deque()
        self._deadlock = DeadlockCheck(table)
        self._full_at: tuple[int, int] | None = None
        """The items and bytes in use when an offer last had to wait under `block`."""
        self._lag_drops = 0
        self._next_lag_warning = 0.0
        self._congested_until = -math.inf
        self.bytes_received = 0
        self.backlogged_writers = 0

    @property
    def is_congested(self) -> bool:
        """Returns true if many writers are sending at once, and nothing is dropped for lag."""
        return self.table.clock() < self._congested_until and not self._lag_drops

    def sharing_info(self) -> pb.Sharing | None:
        """Returns the terms for using shared memory, or None unless all readers can open it."""
        if self._readers and all(reader.shares_memory for reader in self._readers.values()):
            return self.table.slots.sharing_info(self.table.max_steps)
        return None

    # Writers

    def open_writer(self, opening: pb.WriteOpen, wake: Callable[[], None]) -> WriterStream:
        table = self.table
        check_name("A writer's id", opening.writer_id)
        check_name("A producer's name", opening.producer)
        signature = check_signature(table, opening.signature)
        producer = table.ledger.producer(opening.producer)
        if earlier := self._writers.get(opening.writer_id):
            self._end_writer(earlier, AbortedError("The same writer opened another stream."))
        author = self.authors.pop(opening.writer_id, None) or WriterAccount(producer)
        if author.producer is not producer:  # its producer was merged while it was away
            author = WriterAccount(producer, author.accepted, author.dropped)
        author.accepted = max(author.accepted, opening.acknowledged)
        producer.open_writers += 1
        self.authors[opening.writer_id] = author
        writer = self._writers[opening.writer_id] = WriterStream(
            table, opening.writer_id, author, signature, wake
        )
        self._forget_oldest_author()
        return writer

    def _forget_oldest_author(self) -> None:
        if len(self.authors) > 4 * self._config.max_streams:
            del self.authors[next(i for i in self.authors if i not in self._writers)]

    def count_unsent(self, request: pb.CountUnsentRequest) -> None:
        """Adds a writer's own drops to the ledger, once however often the request is sent."""
        ledger = self.table.ledger
        check_name("A sender's id", request.sender_id)
        for name in request.counts:
            check_name("A producer's name", name)
        if request.sender_id in self._writers:
            raise RefusedError("A sender's id must differ from every writer's.")
        # Among the authors, the number of its last request is kept in snapshots too.
        sender = self.authors.setdefault(request.sender_id, WriterAccount(ledger.former))
        self.authors.move_to_end(request.sender_id)
        self._forget_oldest_author()
        if request.number > sender.accepted:
            sender.accepted = request.number
            for name, count in request.counts.items():
                ledger.count_unsent(name, count)

    def handle_write(
        self, writer: WriterStream, offers: Sequence[pb.Offer], data: memoryview
    ) -> None:
        if data:
            self.bytes_received += len(data)
            self.table.slots.reclaim_from(writer.writer_id)
            writer.receive(data)
        if offers:
            is_queued = bool(writer.offered)
            writer.offer(offers)
            if not is_queued:
                self._writer_queue.append(writer)
        self.schedule()
        if offers and self.table.max_steps:  # an actor may gather a stale batch before a tick
            self._explain_to_writer(writer)

    def handle_piece(self, writer: WriterStream, offset: int, data: memoryview) -> None:
        self.bytes_received += len(data)
        try:
            writer.receive(data, offset)
        except RefusedError as error:
            self._end_writer(writer, RefusedError(str(error)))
            raise
        finally:
            self.schedule()

    def close_writer(self, writer: WriterStream, is_final: bool) -> None:
        if self._writers.get(writer.writer_id) is writer:
            self._end_writer(writer, AbortedError("The stream is closed."))
            if is_final:
                del self.authors[writer.writer_id]
            self.schedule()

    def _end_writer(self, writer: WriterStream, why: Exception) -> None:
        del self._writers[writer.writer_id]
        self.authors.move_to_end(writer.writer_id)
        if writer in self._writer_queue:
            self._writer_queue.remove(writer)
        writer.author.producer.open_writers -= 1
        writer.release()
        writer.end_error = why
        writer.wake()

    # Readers

    def open_reader(self, opening: pb.ReadOpen, wake: Callable[[], None]) -> ReaderStream:
        table = self.table
        size = opening.batch_size
        check_name("A reader's id", opening.reader_id)
        if not 0 < size <= MAX_LEASES:
            raise RefusedError(f"A batch must have 1 to {MAX_LEASES:,} trajectories, not {size:,}.")
        if not opening.partial:
            self._deadlock.check_batch_size(size)
        if opening.max_steps and table.config.max_steps is None:
            table.max_steps = opening.max_steps
            table.idle_steps = opening.idle_steps or None
        reader = ReaderStream(table, opening, wake)
        if earlier := self._readers.get(opening.reader_id):
            reader.take_over(earlier)
            self._end_reader(earlier, AbortedError("The same reader opened another stream."))
        self._readers[opening.reader_id] = reader
        self._reader_queue.append(reader)
        return reader

    def handle_read(self, reader: ReaderStream, request: pb.ReadRequest) -> None:
        reader.handle_request(request)
        if not request.close:
            self.schedule()
            if request.HasField("open"):
                self._explain_to_reader(reader)

    def next_response(self, reader: ReaderStream) -> bytes | None:
        response = reader.next_response()
        if response and self._writer_queue and self.table.config.evicts:
            self.schedule()  # the items just sent can now be evicted
        return response

    def close_reader(self, reader: ReaderStream, is_final: bool) -> None:
        if self._readers.get(reader.reader_id) is not reader:
            return
        if is_final or len(self._readers) > self._config.max_streams:
            self._end_reader(reader, AbortedError("The stream is closed."))
            self.schedule()
        else:
            reader.disconnected_at = self.table.clock()

    def _end_reader(self, reader: ReaderStream, why: Exception) -> None:
        del self._readers[reader.reader_id]
        self._reader_queue.remove(reader)
        reader.release()
        reader.end_error = why
        reader.wake()

    # Scheduling

    def schedule(self) -> None:
        """Serves readers and then writers, so that readers get items before they are evicted."""
        self._lag_drops += self.table.expire()
        wanted_batch = self._serve_readers()
        if wanted_batch or self._has_room_for_a_turn():
            self._grant(wanted_batch)

    def _has_room_for_a_turn(self) -> bool:
        """Returns false while a full table has freed too little room to be worth a message.

        The next tick grants that room anyway.
        """
        if self._full_at is None:
            return True
        items, size = self._full_at
        used = self.table.used
        enough = min(_ITEMS_PER_TURN, items // 4)
        return items - used.items >= enough or size - used.bytes >= 8 * CHUNK_BYTES

    def _serve_readers(self) -> int:
        """Draws for readers in turn. Returns the smallest draw still waited for, or 0."""
        queue = self._reader_queue
        while True:
            wanted = []
            for reader in queue:
                if count := reader.needs():
                    if self.table.can_draw(count):
                        break
                    wanted.append(count)
            else:
                return min(wanted, default=0)
            reader.draw(count)
            queue.remove(reader)
            queue.append(reader)
            self._lag_drops = 0
            self._deadlock.note_reader_served()

    def _grant(self, wanted_batch: int) -> None:
        # A writer that got nothing keeps its place, so small items never starve a large one.
        queue = self._writer_queue
        self._full_at = None
        while queue and self._grant_one(queue[0], wanted_batch):
            # Each turn grants one message's worth, since the server's cost is per message.
            writer = queue.popleft()
            turn_ends = writer.credit + CHUNK_BYTES
            for _ in range(_ITEMS_PER_TURN - 1):
                if not writer.offered:
                    break
                item = writer.offered[0]
                if writer.credit + (0 if item.wants_slot else item.size) > turn_ends:
                    break
                if not self._grant_one(writer, wanted_batch):
                    break
            if writer.offered:
                queue.append(writer)
        self.table.slots.make_room_for(self.table.used.bytes)
        if queue and self.table.config.full_policy == "block":
            self._full_at = (self.table.used.items, self.table.used.bytes)

    def _grant_one(self, writer: WriterStream, wanted_batch: int) -> bool:
        table = self.table
        item = writer.offered[0]
        readers = self._reader_queue
        if table.is_at_step_share and table.reserved.items >= sum(r.unmet for r in readers):
            return False
        overflows = bool(wanted_batch and table.exceeded(table.used, item))
        verdict = table.reserve(item, wanted_batch)
        if verdict is Verdict.WAIT:
            return False
        self._deadlock.note_grant(item, overflows)
        writer.grant(keep=verdict is Verdict.GRANT)
        if item.wants_slot:  # count shared bytes too, since they pace weight downloads
            self.bytes_received += item.size - item.stream_size
        return True

    # Timeouts

    def tick(self) -> None:
        """Ends the streams that have timed out, and tells the others why they wait."""
        now = self.table.clock()
        config = self._config
        for reader in list(self._readers.values()):
            left_at = reader.disconnected_at
            if left_at is not None and now - left_at > config.reconnect_seconds:
                self._end_reader(reader, AbortedError("The reader did not come back."))
        for writer in list(self._writers.values()):
            if writer.granted and now - writer.last_progress > config.credit_seconds:
                self._end_writer(writer, AbortedError("The writer left its credit unused."))
        if sum(bool(writer.granted) for writer in self._writers.values()) >= _CONGESTION_WRITERS:
            self._congested_until = now + _CONGESTION_SECONDS
        self.backlogged_writers = sum(writer.has_backlog for writer in self._writers.values())
        self._end_oversized_offers()
        self.table.slots.release_stray_pages()
        self._full_at = None
        self.schedule()
        for writer in self._writer_queue:
            self._explain_to_writer(writer)
        for reader in list(self._readers.values()):
            self._explain_to_reader(reader)

    def _end_oversized_offers(self) -> None:
        """Ends the next writer's stream if a reader has set `max_steps` below its offer."""
        if self._writer_queue and (max_steps := self.table.max_steps):
            head = self._writer_queue[0]
            if head.offered[0].steps > max_steps:
                self._end_writer(head, AbortedError("The table's limits have changed."))

    def _explain_to_writer(self, writer: WriterStream) -> None:
        if writer.offered and not writer.granted:
            why = why_writer_waits(self.table, writer.offered[0])
            if why != writer.waiting_for:
                writer.waiting_for = why
                writer.wake()

    def _explain_to_reader(self, reader: ReaderStream) -> None:
        count = reader.needs()
        table = self.table
        if not count:
            return
        offer = self._writer_queue[0].offered[0] if self._writer_queue else None
        if bound := self._deadlock.impossible_bound(reader, self._readers.values(), offer):
            self._end_reader(reader, RefusedError(why_batch_never_fits(table, count, bound)))
            return
        why = why_reader_waits(table, count, len(self._writers), self._lag_drops)
        reader.explain(why, self._deadlock.is_held_by_readers(offer))
        if self._lag_drops >= count and table.clock() >= self._next_lag_warning:
            self._next_lag_warning = table.clock() + _LAG_WARNING_SECONDS
            log.warning("A reader is starving: %s.", why)
