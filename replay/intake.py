"""One writer's stream: its offers, the credit it has, and the payload that is arriving."""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from ..core.errors import RefusedError
from ..core.limits import check_fits, check_offer
from ..core.signature import Signature, check_match, from_wire, to_wire
from ..core.transport import CHUNK_BYTES
from ..proto import replay_pb2 as pb
from .item import Item
from .ledger import Author
from .table import Table

MAX_OFFERS = 256
# Payloads sent in crumbs are joined, since each piece costs memory that no budget counts.
_SMALLEST_CHUNK = 32 * 1024
_MOST_EARLY_PIECES = 1024
_BYTES_WORTH_ACKNOWLEDGING = 2_000_000
"""A writer on a long link must be able to go on before all that has credit has arrived."""


def write_limits(table: Table) -> pb.WriteLimits:
    return pb.WriteLimits(
        max_bytes=table.config.max_bytes,
        item_overhead=table.overhead,
        max_steps=table.max_steps or 0,
        max_decoded_bytes=table.config.max_decoded_bytes,
        max_offers=MAX_OFFERS,
    )


def agreed_signature(table: Table, fields: Iterable[pb.Field]) -> Signature:
    try:
        signature = from_wire(fields)
        check_match(table.signature or signature, signature)
    except RefusedError:
        table.ledger.refused["signature"] += 1
        raise
    return signature


class Intake:
    def __init__(
        self,
        table: Table,
        writer_id: str,
        author: Author,
        signature: Signature,
        wake: Callable[[], None],
    ) -> None:
        self.writer_id = writer_id
        self.stream = 1 + secrets.randbits(63)
        self.author = author
        self.wake = wake
        self.offered: deque[Item] = deque()
        self.granted: deque[tuple[Item, bool]] = deque()
        """Items with credit, and whether each is to be kept or is only being counted."""
        self.credit = 0
        self.last_progress = table.clock()
        self.waiting_for = ""
        self.ended: Exception | None = None
        """Why the server ended this stream."""
        self._table = table
        self._signature = signature
        self._offered_bytes = 0
        self._received = 0
        self._arrived = 0
        self._chunks: list[bytes] = []
        self._early: dict[int, memoryview] = {}
        """Pieces that wait for the data before them, by offset. Their room is reserved."""
        self._early_bytes = 0
        self._unreserved: deque[int] = deque()
        """Where each granted item starts that is only being counted."""
        self._acknowledged_at = 0
        self._untold_slots: list[int] = []

    @property
    def window_end(self) -> int:
        return self._unreserved[0] if self._unreserved else self.credit

    @property
    def has_backlog(self) -> bool:
        return self._offered_bytes - self._received > CHUNK_BYTES

    def offer(self, offers: Sequence[pb.Offer]) -> None:
        if len(self.offered) + len(self.granted) + len(offers) > MAX_OFFERS:
            raise self._refuse("protocol", f"More than {MAX_OFFERS} offers are unacknowledged.")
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
            except RefusedError as error:
                raise self._refuse("invalid", str(error)) from None
            self.offered.append(item)
            self._offered_bytes += item.size
        # Only an offer that can fit sets the signature, so that a mistake can still be put right.
        if self._table.signature != self._signature:
            self._table.signature = agreed_signature(self._table, to_wire(self._signature))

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
            self._untold_slots.append(item.slot)
            self._offered_bytes -= item.size - item.stream_size
        self.credit += item.stream_size
        self.waiting_for = ""
        self.wake()

    def tell_slots(self) -> list[int]:
        slots, self._untold_slots = self._untold_slots, []
        return slots

    def receive(self, data: memoryview, offset: int | None = None) -> None:
        """Takes the stream's next bytes, or a piece."""
        if offset is None or offset == self._received:
            self._take(data)
            while early := self._early.pop(self._received, None):
                self._early_bytes -= len(early)
                self._take(early)
            return
        self._early_bytes += len(data)
        room = self.window_end - self._received
        fits = 0 < offset - self._received <= room - len(data) and self._early_bytes <= room
        if not fits or not data or offset in self._early or len(self._early) >= _MOST_EARLY_PIECES:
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
        if self._chunks and len(self._chunks[-1]) < _SMALLEST_CHUNK > len(chunk):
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
