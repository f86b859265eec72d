"""A writer's stream to one shard: it offers trajectories, sends them within credit, and resends."""

import asyncio
import itertools
import math
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..core.protocol import CHUNK_BYTES, Bytes, pack, take_bytes
from ..core.shared_memory import LARGEST_SHARED, NO_SLOT, PLACEHOLDER, SMALLEST_SHARED, SharedMemory
from ..core.signature import Signature
from ..proto import replay_pb2 as pb
from .link import Link
from .shards import CALL_ERRORS, Shard

_MAX_PIECE_CALLS = 128

_ITEM_OVERHEAD = 8192
"""This is an upper bound on a payload's header plus the server's bookkeeping for it."""

_BLOCKED_SECONDS = 1.0
"""A full shard gets no rerouted items for this long, or full shards would pass them around."""
_UNRESPONSIVE_SECONDS = 1.0
"""A live shard answers an offer in a tenth of this, with credit or the reason it has none."""
_LOW_LATENCY_SECONDS = 0.0015
"""Below this round-trip time, one stream keeps a server busy, and pieces would only add calls."""
_BUFFER_PER_RTT_SECOND = 1200e6
"""The buffer for each second of round-trip time. An item is in flight for about four trips."""
_BUFFER_PER_CREDIT = 3
_RAW_BUFFER_BYTES = 12_000_000
"""The extra buffer for raw trajectories. Without it, so few fit that each needs a message."""
_BYTES_WORTH_PIECES = 4 * CHUNK_BYTES
_WITHOUT_PIECES_SECONDS = 5.0
"""Pieces pause this long after one fails, since a proxy may route them to the wrong server."""


@dataclass(slots=True, eq=False)
class EncodedItem:
    payload: bytes | memoryview
    offer: pb.Offer
    decoded_bytes: int
    signature: Signature
    is_raw: bool
    """This is true if the payload was left uncompressed, to go through shared memory."""
    stream_size: int = 0
    """The bytes of credit that the item used."""


class WriteLink(Link[bytes, pb.WriteResponse]):
    def __init__(
        self,
        shard: Shard,
        opening: pb.WriteOpen,
        on_change: Callable[[], None],
        on_accepted: Callable[[list[EncodedItem]], None],
    ) -> None:
        super().__init__(shard, on_change)
        self.items: deque[EncodedItem] = deque()
        """The unacknowledged items, in the order in which the server numbers them."""
        self.limits: pb.WriteLimits | None = None
        self.last_response = time.monotonic()
        self.slots = SlotWriter()
        self._was_raw = False
        self._opening = opening
        self._on_accepted = on_accepted
        self._acknowledged = 0
        self._last_blocked = -math.inf
        self._dropped: Counter[str] = Counter()
        self._dropped_earlier: Counter[str] = Counter()
        self._in_doubt = 0
        """The number of `items` that had credit, and so may have been accepted."""
        self._offered = self._credit = self._credit_used = 0
        self._unsent: deque[bytes | memoryview] = deque()
        self._stream = self._window_end = self._sent = self._credit_acknowledged = 0
        self._pieces = _PieceSender(shard, self._on_piece_done)
        self._to_credit = _RoundTripTimer()
        self._to_acknowledgement = _RoundTripTimer()
        self._backlogged_writers = 0
        self._next_pieces = self._last_progress = -math.inf

    @property
    def _round_trip_seconds(self) -> float:
        """Returns the round-trip time, or 0 if it is unknown."""
        # Either may be too long: credit can wait for room, and an acknowledgement for more data.
        seconds = min(self._to_credit.seconds, self._to_acknowledgement.seconds)
        return seconds if math.isfinite(seconds) else 0

    @property
    def _has_high_latency(self) -> bool:
        # Each other busy writer has a message in flight too, which slows the server's answers.
        return self._round_trip_seconds > _LOW_LATENCY_SECONDS * max(1, self._backlogged_writers)

    @property
    def extra_buffer_bytes(self) -> int:
        """Returns how much more the writer should buffer to keep this link busy."""
        if self._was_raw:
            return _RAW_BUFFER_BYTES // max(1, self._backlogged_writers)
        if not self._has_high_latency:
            return 0
        in_use = max(0, self._credit - self._credit_acknowledged)
        in_flight = int(self._round_trip_seconds * _BUFFER_PER_RTT_SECOND)
        return min(in_flight, _BUFFER_PER_CREDIT * in_use)

    @property
    def dropped(self) -> Counter[str]:
        return self._dropped + self._dropped_earlier

    def has_room(self, share: int) -> bool:
        most = min(share, self.limits.max_offers) if self.is_open and self.limits else 0
        return len(self.items) < most

    def is_blocked(self) -> bool:
        """Returns true if the shard says it is full, and was sent none of the waiting items."""
        return self.is_open and bool(self.waiting_for and self.items) and not self._in_doubt

    def is_idle(self) -> bool:
        recently_blocked = time.monotonic() - self._last_blocked < _BLOCKED_SECONDS
        return self.is_open and not self.items and not recently_blocked

    def is_unresponsive(self) -> bool:
        """Returns true if an answer is long overdue, as from a frozen or unreachable shard."""
        is_owed = self.is_open and bool(self.items) and not self.waiting_for
        return is_owed and time.monotonic() - self._last_progress > _UNRESPONSIVE_SECONDS

    def abandon_stream(self) -> None:
        self.restart()
        self.has_failed = True
        self.waiting_for = self.shard.no_answer
        # Count the silence from now, since it may be this process that was paused.
        self.last_response = time.monotonic() - _UNRESPONSIVE_SECONDS

    def add(self, item: EncodedItem) -> None:
        if not self.items:
            self._last_progress = time.monotonic()
        self.items.append(item)
        self._was_raw = item.is_raw
        self._wake_sender.set()

    def take_back(self, in_doubt_too: bool) -> list[EncodedItem]:
        """Removes items from a broken or restarted link, for another shard to take."""
        if in_doubt_too and self._in_doubt:
            # The server's count for this id no longer says which item comes next.
            self.id = uuid.uuid4().hex
            self._acknowledged = 0
            self._in_doubt = 0
            self._dropped_earlier = self.dropped
            self._dropped = Counter()
            self.restart()
        return [self.items.pop() for _ in range(len(self.items) - self._in_doubt)][::-1]

    async def _run_stream(self) -> None:
        self._pieces = pieces = _PieceSender(self.shard, self._on_piece_done)
        try:
            await super()._run_stream()
        finally:
            pieces.cancel()

    def restart(self) -> None:
        self._pieces.cancel()
        super().restart()

    def _on_piece_done(self, has_arrived: bool) -> None:
        if has_arrived:
            self._last_progress = time.monotonic()
            if self._unsent:
                self._wake_sender.set()
        elif self.is_open and not self._closing:
            self._next_pieces = time.monotonic() + _WITHOUT_PIECES_SECONDS
            self.restart()

    def _call(self) -> Any:
        return self.shard.write(metadata=self.shard.metadata)

    def _first_request(self) -> bytes:
        self._offered = self._credit = self._credit_used = 0
        self._credit_acknowledged = self._sent = 0
        self._unsent.clear()
        self.slots.begin_stream()
        self._to_credit.begin_stream()
        self._to_acknowledgement.begin_stream()
        request = pb.WriteRequest(open=self._opening)
        request.open.writer_id = self.id
        request.open.acknowledged = self._acknowledged
        return request.SerializeToString()

    def _next_request(self) -> bytes | None:
        if not self.is_open:
            return None
        offers = []
        for item in itertools.islice(self.items, self._offered, None):
            if item.is_raw:
                item.offer.wants_slot = bool(self.slots.memory)
            offers.append(item.offer)
        self._offered = len(self.items)
        offered_bytes = sum(len(PLACEHOLDER) if o.wants_slot else o.size for o in offers)
        self._to_credit.note_request(offered_bytes)
        used_before = self._credit_used
        while self._credit_used < self._credit:
            item = self.items[self._in_doubt]
            wants_slot = item.offer.wants_slot
            payload = self.slots.place(item.payload) if wants_slot else item.payload
            if payload is None:
                self.restart()
                return None
            item.stream_size = len(payload)
            self._unsent.append(payload)
            self._credit_used += len(payload)
            self._in_doubt += 1
        self._to_acknowledgement.note_request(self._credit_used - used_before)
        data = self._send_data() if self._unsent else []
        return pack(pb.WriteRequest(offers=offers), data) if offers or data else None

    def _send_data(self) -> list[bytes | memoryview]:
        """Sends pieces if the stream has fallen behind. Returns the data for the stream itself."""
        now = time.monotonic()
        use_pieces = self._has_high_latency and now >= self._next_pieces
        if use_pieces and (self._pieces or self._window_end - self._sent > _BYTES_WORTH_PIECES):
            self._sent = self._pieces.send(self._unsent, self._stream, self._sent, self._window_end)
        if self._pieces:
            return []
        data = take_bytes(self._unsent, CHUNK_BYTES)
        self._sent += sum(map(len, data))
        self._last_progress = now
        return data

    def _last_request(self) -> bytes:
        return pb.WriteRequest(close=True).SerializeToString()

    def _handle_response(self, response: pb.WriteResponse) -> None:
        count = response.acknowledged - self._acknowledged
        self._acknowledged = response.acknowledged
        accepted = [self.items.popleft() for _ in range(count)]
        self._on_accepted(accepted)
        if response.HasField("limits"):
            self.limits = response.limits
            self._stream = response.stream
            self._in_doubt = 0
        else:
            self._credit_acknowledged += sum(item.stream_size for item in accepted)
            self._offered -= count
            self._in_doubt -= count
        self._credit = response.credit
        self.slots.handle_response(response)
        self._to_credit.note_answer(response.credit)
        self._to_acknowledgement.note_answer(self._credit_acknowledged)
        self._window_end = response.window_end
        self._backlogged_writers = response.backlogged_writers
        self.waiting_for = response.waiting_for
        if response.dropped:
            self._dropped |= Counter(dict(response.dropped))  # a restarted server counts from 0
        self.last_response = self._last_progress = time.monotonic()
        if response.waiting_for:
            self._last_blocked = self.last_response
        self._wake_sender.set()


class _RoundTripTimer:
    """Measures the shortest time from sending a byte count to the server's answer for it."""

    def __init__(self) -> None:
        self.seconds = math.inf
        self._asked_at = math.inf
        self._asked = self._asked_before = 0

    def begin_stream(self) -> None:
        self._asked_at = math.inf
        self._asked = 0

    def note_request(self, size: int) -> None:
        if size and math.isinf(self._asked_at):
            self._asked_at = time.monotonic()
            self._asked_before = self._asked
        self._asked += size

    def note_answer(self, total: int) -> None:
        """Notes that the server has answered for `total` bytes since the stream began."""
        if total > self._asked_before and math.isfinite(self._asked_at):
            self.seconds = min(self.seconds, time.monotonic() - self._asked_at)
            self._asked_at = math.inf


class _PieceSender:
    """Sends the data of a Write stream as many concurrent `WritePiece` calls.

    The server keeps gRPC's flow-control window small, to bound its memory, so a stream moves only
    one message per round trip. Each call has its own window, and credit limits their number.
    """

    def __init__(self, shard: Shard, on_answer: Callable[[bool], None]) -> None:
        """`on_answer` is called after each piece, with true if it arrived."""
        self._shard = shard
        self._on_answer = on_answer
        self._calls: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        """Returns the number of unanswered calls."""
        return len(self._calls)

    def send(self, unsent: deque[Bytes], stream: int, offset: int, window_end: int) -> int:
        """Sends what the window allows of `unsent`, from `offset`. Returns the new offset."""
        while unsent and offset < window_end and len(self._calls) < _MAX_PIECE_CALLS:
            data = take_bytes(unsent, min(CHUNK_BYTES, window_end - offset))
            request = pack(pb.Piece(stream=stream, offset=offset), data)
            self._calls.add(asyncio.create_task(self._call(request)))
            offset += sum(map(len, data))
        return offset

    async def _call(self, request: bytes) -> None:
        has_arrived = True
        try:
            await self._shard.write_piece(request, metadata=self._shard.metadata)
        except CALL_ERRORS:
            has_arrived = False
        self._calls.discard(asyncio.current_task())
        self._on_answer(has_arrived)

    def cancel(self) -> None:
        for call in self._calls:
            call.cancel()
        self._calls.clear()


class SlotWriter:
    """Writes payloads to a shard's shared memory. Only `accepts` is safe on any thread."""

    def __init__(self) -> None:
        self.memory: SharedMemory | None = None
        self._has_tried = self._has_failed = self._can_check_slots = False
        self._bytes_for_an_item = self._bytes_for_a_step = 0
        self._slots: deque[int] = deque()

    def begin_stream(self) -> None:
        self.memory = None
        self._has_tried = self._has_failed
        self._slots.clear()

    def handle_response(self, response: pb.WriteResponse) -> None:
        terms = response.sharing
        if not self._has_tried and response.HasField("sharing"):
            self._has_tried = True
            self._can_check_slots = terms.stamps_granted_slots
            self.memory = SharedMemory.open(terms.memory)
        self._bytes_for_an_item = terms.bytes_for_an_item
        self._bytes_for_a_step = terms.bytes_for_a_step
        self._slots.extend(response.slots)

    def accepts(self, size: int, steps: int) -> bool:
        """Returns true if the shard wants a trajectory of this size uncompressed."""
        most = min(max(self._bytes_for_an_item, steps * self._bytes_for_a_step), LARGEST_SHARED)
        return bool(self.memory) and SMALLEST_SHARED <= size <= most - _ITEM_OVERHEAD

    def place(self, payload: bytes | memoryview) -> bytes | memoryview | None:
        """Writes a payload to its slot, if it got one. Returns the bytes for the stream.

        Returns None if the stream must restart: the server took the slot back while this process
        was paused, or the slot cannot be written, as under `ulimit -f`.
        """
        if (slot := self._slots.popleft()) == NO_SLOT:
            return payload
        assert self.memory
        if self._can_check_slots and not self.memory.is_stamped(slot):
            return None
        try:
            self.memory.write(slot, payload)
        except OSError:
            self._has_failed = True  # so later streams do not try again
            return None
        return PLACEHOLDER
