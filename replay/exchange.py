"""Matches one table's writers and readers: grants credit and deals batches, each in turn."""

import logging
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence

from ..core.errors import HeadraceError, RefusedError
from ..core.protocol import CHUNK_BYTES
from ..core.signature import check_name
from ..proto import replay_pb2 as pb
from .config import ReplayConfig
from .deadlock import (
    DeadlockCheck,
    check_batch_fits,
    why_batch_never_fits,
    why_reader_waits,
    why_writer_waits,
)
from .ledger import Author
from .streams import MAX_LEASES, Intake, Outlet, agreed_signature
from .table import Table, Verdict

log = logging.getLogger(__name__)

_LAG_WARNING_SECONDS = 60
_ITEMS_PER_TURN = 128
_CROWD = 32
_CROWD_MEMORY_SECONDS = 1.0


class Interrupted(HeadraceError):
    """The server ended a stream, and the client may open another."""


class Exchange:
    def __init__(self, table: Table, config: ReplayConfig) -> None:
        self.table = table
        self.authors: OrderedDict[str, Author] = OrderedDict()
        """Writers that may reconnect, by id, with the one that was last heard from at the end."""
        self._config = config
        self._intakes: dict[str, Intake] = {}
        self._outlets: dict[str, Outlet] = {}
        self._credit_line: deque[Intake] = deque()
        self._deal_line: deque[Outlet] = deque()
        self._deadlock = DeadlockCheck(table)
        self._full_at: tuple[int, int] | None = None
        """The items and bytes in use when an offer last had to wait under `block`."""
        self._lag_drops = 0
        self._next_lag_warning = 0.0
        self._crowded_until = -math.inf
        self.bytes_received = 0
        self.backlogged_writers = 0

    @property
    def is_crowded(self) -> bool:
        """Many writers are sending at once, and what they send is fresh enough to be used."""
        return self.table.clock() < self._crowded_until and not self._lag_drops

    def invitation(self) -> pb.Sharing | None:
        """None while any reader would have to be sent the uncompressed payloads."""
        if self._outlets and all(outlet.shares_memory for outlet in self._outlets.values()):
            return self.table.slots.invitation(self.table.max_steps)
        return None

    # Writers

    def open_writer(self, opening: pb.WriteOpen, wake: Callable[[], None]) -> Intake:
        table = self.table
        check_name("A writer's id", opening.writer_id)
        check_name("A producer's name", opening.producer)
        signature = agreed_signature(table, opening.signature)
        producer = table.ledger.producer(opening.producer)
        if earlier := self._intakes.get(opening.writer_id):
            self._end_writer(earlier, Interrupted("The same writer opened another stream."))
        author = self.authors.pop(opening.writer_id, None) or Author(producer)
        if author.producer is not producer:  # its name was merged away while it was gone
            counted = author
            author = Author(producer)
            author.accepted = counted.accepted
            author.dropped = counted.dropped
        author.accepted = max(author.accepted, opening.acknowledged)
        producer.open_writers += 1
        self.authors[opening.writer_id] = author
        intake = self._intakes[opening.writer_id] = Intake(
            table, opening.writer_id, author, signature, wake
        )
        if len(self.authors) > 4 * self._config.max_streams:
            del self.authors[next(i for i in self.authors if i not in self._intakes)]
        return intake

    def hear_writer(self, intake: Intake, offers: Sequence[pb.Offer], data: memoryview) -> None:
        if data:
            self.bytes_received += len(data)
            self.table.slots.take_back_from(intake.writer_id)
            intake.receive(data)
        if offers:
            in_line = bool(intake.offered)
            intake.offer(offers)
            if not in_line:
                self._credit_line.append(intake)
        self.pump()

    def hear_piece(self, intake: Intake, offset: int, data: memoryview) -> None:
        self.bytes_received += len(data)
        try:
            intake.receive(data, offset)
        except RefusedError as error:
            self._end_writer(intake, RefusedError(str(error)))
            raise
        finally:
            self.pump()

    def close_writer(self, intake: Intake, for_good: bool) -> None:
        if self._intakes.get(intake.writer_id) is intake:
            self._end_writer(intake, Interrupted("The stream is closed."))
            if for_good:
                del self.authors[intake.writer_id]
            self.pump()

    def _end_writer(self, intake: Intake, why: Exception) -> None:
        del self._intakes[intake.writer_id]
        self.authors.move_to_end(intake.writer_id)
        if intake in self._credit_line:
            self._credit_line.remove(intake)
        intake.author.producer.open_writers -= 1
        intake.release()
        intake.ended = why
        intake.wake()

    # Readers

    def open_reader(self, opening: pb.ReadOpen, wake: Callable[[], None]) -> Outlet:
        table = self.table
        size = opening.batch_size
        check_name("A reader's id", opening.reader_id)
        if not 0 < size <= MAX_LEASES:
            raise RefusedError(f"A batch must have 1 to {MAX_LEASES:,} trajectories, not {size:,}.")
        if not opening.partial:
            check_batch_fits(table, size)
        if opening.max_steps and table.config.max_steps is None:
            table.max_steps = opening.max_steps
            table.idle_steps = opening.idle_steps or None
        outlet = Outlet(table, opening, wake)
        if earlier := self._outlets.get(opening.reader_id):
            outlet.take_over(earlier)
            self._end_reader(earlier, Interrupted("The same reader opened another stream."))
        self._outlets[opening.reader_id] = outlet
        self._deal_line.append(outlet)
        return outlet

    def hear_reader(self, outlet: Outlet, request: pb.ReadRequest) -> None:
        outlet.hear(request)
        if not request.close:
            self.pump()
            if request.HasField("open"):
                self._explain_to_reader(outlet)

    def next_response(self, outlet: Outlet) -> bytes | None:
        response = outlet.next_response()
        if response and self._credit_line and self.table.config.evicts:
            self.pump()  # what was waiting to be sent can now be evicted
        return response

    def close_reader(self, outlet: Outlet, for_good: bool) -> None:
        if self._outlets.get(outlet.reader_id) is not outlet:
            return
        if for_good or len(self._outlets) > self._config.max_streams:
            self._end_reader(outlet, Interrupted("The stream is closed."))
            self.pump()
        else:
            outlet.cut_off_at = self.table.clock()

    def _end_reader(self, outlet: Outlet, why: Exception) -> None:
        del self._outlets[outlet.reader_id]
        self._deal_line.remove(outlet)
        outlet.release()
        outlet.ended = why
        outlet.wake()

    # Matching

    def pump(self) -> None:
        """Does all that can be done now. Readers go first, so that they get what is about to go."""
        self._lag_drops += self.table.expire()
        wanted_batch = self._deal()
        if wanted_batch or self._has_room_for_a_turn():
            self._grant(wanted_batch)

    def _has_room_for_a_turn(self) -> bool:
        """Whether to grant credit now.

        Credit for a full table waits until it is worth a message, or until the next tick.
        """
        if self._full_at is None:
            return True
        (items, size) = self._full_at
        used = self.table.used
        enough = min(_ITEMS_PER_TURN, items // 4)
        return items - used.items >= enough or size - used.bytes >= 8 * CHUNK_BYTES

    def _deal(self) -> int:
        """Returns the smallest number of draws for which a reader is left waiting."""
        line = self._deal_line
        while True:
            wanted = []
            for outlet in line:
                if count := outlet.needs():
                    if self.table.can_draw(count):
                        break
                    wanted.append(count)
            else:
                return min(wanted, default=0)
            outlet.deal(count)
            line.remove(outlet)
            line.append(outlet)
            self._lag_drops = 0
            self._deadlock.note_deal()

    def _grant(self, wanted_batch: int) -> None:
        # A writer that got nothing keeps its place, so small items never starve a large one.
        line = self._credit_line
        self._full_at = None
        while line and self._grant_one(line[0], wanted_batch):
            # A turn is a message's worth, since messages are what costs the server time.
            intake = line.popleft()
            turn_ends = intake.credit + CHUNK_BYTES
            for _ in range(_ITEMS_PER_TURN - 1):
                if not intake.offered:
                    break
                item = intake.offered[0]
                if intake.credit + (0 if item.wants_slot else item.size) > turn_ends:
                    break
                if not self._grant_one(intake, wanted_batch):
                    break
            if intake.offered:
                line.append(intake)
        self.table.slots.make_room_for(self.table.used.bytes)
        if line and self.table.config.full_policy == "block":
            self._full_at = (self.table.used.items, self.table.used.bytes)

    def _grant_one(self, intake: Intake, wanted_batch: int) -> bool:
        table = self.table
        item = intake.offered[0]
        if table.has_enough and table.reserved.items >= sum(o.unmet for o in self._deal_line):
            return False
        overflows = bool(wanted_batch and table.exceeded(table.used, item))
        verdict = table.reserve(item, wanted_batch)
        if verdict is Verdict.WAIT:
            return False
        self._deadlock.note_grant(item, overflows)
        intake.grant(keep=verdict is Verdict.GRANT)
        if item.wants_slot:  # it earns weights their share of the link all the same
            self.bytes_received += item.size - item.stream_size
        return True

    # Time

    def tick(self) -> None:
        """Ends what has waited too long, and tells the rest why they wait."""
        now = self.table.clock()
        config = self._config
        for outlet in list(self._outlets.values()):
            if outlet.cut_off_at is not None and now - outlet.cut_off_at > config.reconnect_seconds:
                self._end_reader(outlet, Interrupted("The reader did not come back."))
        for intake in list(self._intakes.values()):
            if intake.granted and now - intake.last_progress > config.credit_seconds:
                self._end_writer(intake, Interrupted("The writer left its credit unused."))
        if sum(bool(intake.granted) for intake in self._intakes.values()) >= _CROWD:
            self._crowded_until = now + _CROWD_MEMORY_SECONDS
        self.backlogged_writers = sum(intake.has_backlog for intake in self._intakes.values())
        self._end_oversized_offers()
        self.table.slots.sweep()
        self._full_at = None
        self.pump()
        for intake in self._credit_line:
            why = why_writer_waits(self.table, intake.offered[0])
            if not intake.granted and why != intake.waiting_for:
                intake.waiting_for = why
                intake.wake()
        for outlet in list(self._outlets.values()):
            self._explain_to_reader(outlet)

    def _end_oversized_offers(self) -> None:
        """Ends the streams whose next offer can never fit.

        A reader may have set max_steps below an offer that is already in line.
        """
        if self._credit_line and (max_steps := self.table.max_steps):
            head = self._credit_line[0]
            if head.offered[0].steps > max_steps:
                self._end_writer(head, Interrupted("The table's limits have changed."))

    def _explain_to_reader(self, outlet: Outlet) -> None:
        count = outlet.needs()
        table = self.table
        if not count:
            return
        offer = self._credit_line[0].offered[0] if self._credit_line else None
        if bound := self._deadlock.impossible_bound(outlet, self._outlets.values(), offer):
            self._end_reader(outlet, RefusedError(why_batch_never_fits(table, count, bound)))
            return
        why = why_reader_waits(table, count, len(self._intakes), self._lag_drops)
        outlet.explain(why, self._deadlock.is_jammed(offer))
        if self._lag_drops >= count and table.clock() >= self._next_lag_warning:
            self._next_lag_warning = table.clock() + _LAG_WARNING_SECONDS
            log.warning("A reader is starving: %s.", why)
