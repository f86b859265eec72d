"""The server's side of one writer's stream, and of one reader's."""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from ..core.errors import RefusedError
from ..core.protocol import CHUNK_BYTES, check_fits, check_offer, pack, take_bytes
from ..core.shared_memory import NO_SLOT
from ..core.signature import Signature, check_match, check_name, from_wire, to_wire
from ..proto import replay_pb2 as pb
from .ledger import Item, WriterAccount
from .table import Draw, Table

_MAX_OFFERS = 256
# Smaller chunks are joined, since each chunk costs memory that no budget counts.
_MIN_CHUNK_BYTES = 32 * 1024
_MAX_EARLY_PIECES = 1024
_BYTES_WORTH_ACKNOWLEDGING = 2_000_000
"""Acknowledging this often lets a distant writer go on before all its credit is used."""

MAX_LEASES = 32_768
_RESPONSE_BYTES = 2_000_000
_DELIVERIES_PER_RESPONSE = 2048


def write_limits(table: Table) -> pb.WriteLimits:
    return pb.WriteLimits(
        max_bytes=table.config.max_bytes,
        item_overhead=table.overhead,
        max_steps=table.max_steps or 0,
        max_decoded_bytes=table.config.max_decoded_bytes,
        max_offers=_MAX_OFFERS,
    )


def check_signature(table: Table, fields: Iterable[pb.Field]) -> Signature:
    try:
        signature = from_wire(fields)
        check_match(table.signature or signature, signature)
    except RefusedError:
        table.ledger.refused["signature"] += 1
        raise
    return signature


class WriterStream:
    """A writer's stream. Each item is offered, granted credit, received and then committed."""

    def __init__(
        self,
        table: Table,
        writer_id: str,
        author: WriterAccount,
        signature: Signature,
        wake: Callable[[], None],
    ) -> None:
        self.writer_id = writer_id
        self.stream_id = 1 + secrets.randbits(63)
        self.author = author
        self.wake = wake
        self.offered: deque[Item] = deque()
        self.granted: deque[tuple[Item, bool]] = deque()
        """The items with credit. The flag is false for one that will be counted and dropped."""
        self.credit = 0
        self.last_progress = table.clock()
        self.waiting_for = ""
        self.end_error: Exception | None = None
        """The reason why the server ended this stream, if it has."""
        self._table = table
        self._signature = signature
        self._offered_bytes = 0
        self._received = 0
        self._arrived = 0
        self._chunks: list[bytes] = []
        self._early: dict[int, memoryview] = {}
        """The pieces that arrived out of order, by offset. Their room is already reserved."""
        self._early_bytes = 0
        self._unreserved: deque[int] = deque()
        """The stream offset of each granted item that will be dropped, and so has no room."""
        self._acknowledged_at = 0
        self._new_slots: list[int] = []

    @property
    def window_end(self) -> int:
        return self._unreserved[0] if self._unreserved else self.credit

    @property
    def has_backlog(self) -> bool:
        return self._offered_bytes - self._received > CHUNK_BYTES

    def offer(self, offers: Sequence[pb.Offer]) -> None:
        if len(self.offered) + len(self.granted) + len(offers) > _MAX_OFFERS:
            raise self._refuse("protocol", f"More than {_MAX_OFFERS} offers are unacknowledged.")
        if not self.offered and not self.granted:
            self.last_progress = self._table.clock()
        limits = write_limits(self._table)
        for offer in offers:
            priority = offer.priority if offer.HasField("priority") else 1.0
            item = Item(self.author, offer.size, offer.steps, offer.policy_version, priority)
            item.wants_slot = offer.wants_slot
            if not item.size:
                raise self._refuse("protocol", "An offer needs a size above zero.")
            try:
                check_offer(item.steps, item.policy_version, priority)
                check_fits(self._table.name, limits, item.size, item.steps)
                if offer.producer:
                    check_name("A producer's name", offer.producer)
                    item.author = self._table.ledger.author_named(offer.producer)
            except RefusedError as error:
                raise self._refuse("invalid", str(error)) from None
            self.offered.append(item)
            self._offered_bytes += item.size
        # Only a valid offer sets the table's signature, so a refused writer can try another.
        if self._table.signature != self._signature:
            self._table.signature = check_signature(self._table, to_wire(self._signature))

    def grant(self, keep: bool) -> None:
        if not self.granted:
            self.last_progress = self._table.clock()
        item = self.offered.popleft()
        self.granted.append((item, keep))
        if not keep:
            self._unreserved.append(self.credit)
        if item.wants_slot:
            if keep:
                self._table.slots.assign(item)
            self._new_slots.append(item.slot)
            self._offered_bytes -= item.size - item.stream_size
        self.credit += item.stream_size
        self.waiting_for = ""
        self.wake()

    def pop_new_slots(self) -> list[int]:
        slots, self._new_slots = self._new_slots, []
        return slots

    def receive(self, data: memoryview, offset: int | None = None) -> None:
        """Takes the stream's next bytes, or the piece of it that starts at `offset`."""
        if offset is None or offset == self._received:
            self._take(data)
            while early := self._early.pop(self._received, None):
                self._early_bytes -= len(early)
                self._take(early)
            return
        self._early_bytes += len(data)
        room = self.window_end - self._received
        fits = 0 < offset - self._received <= room - len(data) and self._early_bytes <= room
        if not fits or not data or offset in self._early or len(self._early) >= _MAX_EARLY_PIECES:
            raise self._refuse("protocol", "A piece is outside the window, or was sent twice.")
        self._early[offset] = data
        self.last_progress = self._table.clock()

    def _take(self, data: memoryview) -> None:
        self._received += len(data)
        if self._received > self.credit:
            raise self._refuse("protocol", "The writer sent more bytes than it had credit for.")
        self.last_progress = self._table.clock()
        start = 0
        while start < len(data):
            item, keep = self.granted[0]
            size = item.stream_size
            end = min(len(data), start + size - self._arrived)
            if keep:
                self._keep(bytes(data[start:end]))
            self._arrived += end - start
            start = end
            if self._arrived == size:
                self._finish()

    def _keep(self, chunk: bytes) -> None:
        if self._chunks and len(self._chunks[-1]) < _MIN_CHUNK_BYTES > len(chunk):
            self._chunks[-1] += chunk
        else:
            self._chunks.append(chunk)

    def _finish(self) -> None:
        item, keep = self.granted.popleft()
        if keep:
            item.chunks = tuple(self._chunks)
            self._chunks.clear()
            self._table.commit(item)
        else:
            self._unreserved.popleft()
            self._table.discard(item)
        if item.author is not self.author:  # the ledger counted it for another producer
            self.author.accepted += 1
        self._arrived = 0
        if not self.granted or self._received - self._acknowledged_at >= _BYTES_WORTH_ACKNOWLEDGING:
            self._acknowledged_at = self._received
            self.wake()

    def release(self) -> None:
        """Returns all credit to the table."""
        for item, keep in self.granted:
            if keep:
                self._table.cancel(item, self.writer_id)
        self.granted.clear()
        self.offered.clear()
        self._early.clear()
        self._chunks.clear()

    def _refuse(self, reason: str, message: str) -> RefusedError:
        self._table.ledger.refused[reason] += 1
        return RefusedError(message)


class ReaderStream:
    """A reader's stream. Each draw is numbered, and leased until it is acknowledged."""

    def __init__(self, table: Table, opening: pb.ReadOpen, wake: Callable[[], None]) -> None:
        self.reader_id = opening.reader_id
        self.wake = wake
        self.batch_size = opening.batch_size
        self.partial = opening.partial
        self.demand = 0
        self.shares_memory = False
        self.end_error: Exception | None = None
        """The reason why the server ended this stream, if it has."""
        self.disconnected_at: float | None = None
        self._table = table
        self._drawn = self._acknowledged = opening.received
        self._corrupt = 0
        self._leases: dict[int, Item] = {}
        self._unsent: deque[Draw] = deque()
        self._unsent_data: deque[bytes | memoryview] = deque()
        self._has_sent_signature = False
        self._explanation = self._sent_explanation = ("", pb.JAM_NONE)

    def take_over(self, earlier: "ReaderStream") -> None:
        """Keeps the leases of what the reader received on its earlier stream."""
        self._leases, self._corrupt = earlier.hand_over(received=self._drawn)
        self._acknowledged = min(self._leases, default=self._drawn)

    def hand_over(self, received: int) -> tuple[dict[int, Item], int]:
        """Returns the leases below `received` and the corrupt count, and requeues the rest."""
        kept = {n: self._leases.pop(n) for n in list(self._leases) if n < received}
        self.release()
        return kept, self._corrupt

    def handle_request(self, request: pb.ReadRequest) -> None:
        if request.acknowledged > self._drawn - len(self._unsent):
            raise RefusedError("The reader acknowledged deliveries that it was never sent.")
        for number in request.corrupt:
            if item := self._leases.pop(number, None):
                self._table.reject(item)
                self._corrupt += 1
        self._corrupt = max(self._corrupt, request.corrupt_count)
        for number in range(self._acknowledged, request.acknowledged):
            if item := self._leases.pop(number, None):
                self._table.acknowledge(item)
        self._acknowledged = max(self._acknowledged, request.acknowledged)
        self.demand = max(0 if request.may_lower_demand else self.demand, request.demand)
        self.shares_memory |= request.shares_memory

    @property
    def unmet(self) -> int:
        return self.demand - self._drawn if self.needs() else 0

    def needs(self) -> int:
        """Returns the number of draws that the reader needs at once, or 0 if it needs none."""
        # Complete the current batch, which a corrupt item or a reconnect may have left short.
        rest = self.batch_size - (self._drawn - self._corrupt) % self.batch_size
        count = min(1 if self.partial else rest, self.demand - self._drawn)
        full = self._drawn - self._acknowledged + count > MAX_LEASES
        return 0 if full or self.disconnected_at is not None else max(count, 0)

    def draw(self, count: int) -> None:
        for _ in range(count):
            draw = self._table.draw()
            self._leases[self._drawn] = draw.item
            self._unsent.append(draw)
            self._drawn += 1
        self._explanation = self._sent_explanation = ("", pb.JAM_NONE)
        self.wake()

    def explain(self, waiting_for: str, is_held_by_readers: bool) -> None:
        jam = pb.JAM_NONE
        if is_held_by_readers:
            alone = len(self._leases) >= self._table.leased.items
            jam = pb.JAM_BY_THIS_READER if alone else pb.JAM_BY_READERS
        self._explanation = (waiting_for, jam)
        if self._explanation != self._sent_explanation:
            self.wake()

    def next_response(self) -> bytes | None:
        response = pb.ReadResponse()
        if not self._unsent and not self._unsent_data:
            if self._explanation == self._sent_explanation:
                return None
            response.waiting_for, response.jam = self._sent_explanation = self._explanation
        if self._table.signature and not self._has_sent_signature:
            response.signature.extend(to_wire(self._table.signature))
            response.max_decoded_bytes = self._table.config.max_decoded_bytes
            if sharing_info := self._table.slots.sharing_info(self._table.max_steps):
                response.shared_memory.CopyFrom(sharing_info.memory)
            self._has_sent_signature = True
        size = sum(map(len, self._unsent_data))
        for _ in range(min(len(self._unsent), _DELIVERIES_PER_RESPONSE)):
            if size >= _RESPONSE_BYTES:
                break
            item, probability, table_size = self._unsent.popleft()
            delivery = response.deliveries.add(
                key=item.key,
                size=item.size,
                steps=item.steps,
                policy_version=item.policy_version,
                priority=item.priority,
                probability=probability,
                table_size=table_size,
                redelivered=item.redelivered,
            )
            if self.shares_memory and item.slot != NO_SLOT:
                delivery.slot = item.slot
            else:
                self._unsent_data.extend(map(bytes, item.chunks))
                size += item.size
            self._table.note_sent(item)
        return pack(response, take_bytes(self._unsent_data, _RESPONSE_BYTES))

    def release(self) -> None:
        """Requeues every draw that the reader has not acknowledged."""
        for draw in self._unsent:
            self._table.note_sent(draw.item)
        for item in reversed(self._leases.values()):
            self._table.requeue(item)
        self._leases.clear()
        self._unsent.clear()
        self._unsent_data.clear()
