"""A reader's stream to one shard: asks for deliveries, reassembles them, and acknowledges."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.protocol import unpack
from ..core.shared_memory import SharedMemory
from ..core.signature import Signature, from_wire
from ..proto import replay_pb2 as pb
from .link import Link
from .shards import Shard

_CORRUPT_PER_REQUEST = 10_000
_LINGER_SECONDS = 0.002


class Arrival(NamedTuple):
    """A delivery that has arrived whole, with its number on its link."""

    link: "ReadLink"
    number: int
    delivery: pb.Delivery
    payload: bytes | memoryview
    memory: SharedMemory | None = None
    """The shared memory that holds the payload, if it did not come in the stream."""

    def is_overwritten(self) -> bool:
        """Returns true if the server timed this reader out and reused the slot.

        The answer counts only if it is asked for after the payload was copied.
        """
        return bool(self.memory and not self.memory.holds(self.delivery.slot, self.delivery.key))


class ReadLink(Link[pb.ReadRequest, bytes]):
    def __init__(self, shard: Shard, opening: pb.ReadOpen, on_change: Callable[[], None]) -> None:
        super().__init__(shard, on_change)
        self.arrivals: deque[Arrival] = deque()
        self.signature: Signature = ()
        self.max_decoded_bytes = 0
        self.jam = pb.JAM_NONE
        self.taken = 0
        """The number of deliveries that were handed to the user or found corrupt."""
        self.is_behind = False
        """This is true if the shard was late with its share, and has sent nothing since."""
        self._opening = opening
        self._received = self._demand = self._acknowledged = 0
        self._sent_state = (0, 0, False)
        self._linger: asyncio.TimerHandle | None = None
        self._memory: SharedMemory | None = None
        self._corrupt: list[int] = []
        self._corrupt_sent = self._corrupt_count = 0
        self._announced: deque[pb.Delivery] = deque()
        self._pieces: list[memoryview] = []
        self._pieces_size = 0

    @property
    def held(self) -> int:
        """Returns the number of deliveries that have arrived and are not yet taken."""
        return self._received - self.taken

    @property
    def outstanding(self) -> int:
        return max(0, self._demand - self._received)

    def set_demand(self, count: int) -> None:
        """Asks for `count` deliveries beyond those received, which may lower the demand."""
        if count != self.outstanding:
            self._demand = self._received + count
            self._wake_sender.set()

    def acknowledge(self, below: int) -> None:
        self._acknowledged = below
        self.jam = pb.JAM_NONE
        self._wake_sender.set()

    def reject(self, number: int) -> None:
        self._corrupt.append(number)
        self._corrupt_count += 1
        self.taken += 1
        self._demand = max(self._demand, self._received) + 1
        self._wake_sender.set()

    def linger(self) -> None:
        """Delays the next request for a moment, so that it covers several batches."""
        if not self._linger:
            self._linger = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.send_now)

    def send_now(self) -> None:
        if self._linger:
            self._linger.cancel()
            self._linger = None
            self._wake_sender.set()

    def _call(self) -> Any:
        return self.shard.read(metadata=self.shard.metadata)

    def _first_request(self) -> pb.ReadRequest:
        self._announced.clear()
        self._pieces = []
        self._pieces_size = 0
        self.jam = pb.JAM_NONE
        self._memory = None
        # The last reports may have been lost with the stream, and repeating them is harmless.
        self._corrupt = self._corrupt[-_CORRUPT_PER_REQUEST:]
        self._corrupt_sent = 0
        request = self._build_request()
        request.open.CopyFrom(self._opening)
        request.open.reader_id = self.id
        request.open.received = self._received
        return request

    def _build_request(self) -> pb.ReadRequest:
        corrupt = self._corrupt[self._corrupt_sent :]
        del self._corrupt[:-_CORRUPT_PER_REQUEST]
        self._sent_state = self._state()
        self._corrupt_sent = len(self._corrupt)
        return pb.ReadRequest(
            demand=self._demand,
            acknowledged=self._acknowledged,
            corrupt=corrupt,
            corrupt_count=self._corrupt_count,
            may_lower_demand=True,
            shares_memory=bool(self._memory),
        )

    def _state(self) -> tuple[int, int, bool]:
        return self._demand, self._acknowledged, bool(self._memory)

    def _next_request(self) -> pb.ReadRequest | None:
        return None if self._linger or self._sent_state == self._state() else self._build_request()

    def _last_request(self) -> pb.ReadRequest:
        request = self._build_request()
        request.close = True
        return request

    def _handle_response(self, raw: bytes) -> None:
        response, data = unpack(pb.ReadResponse, raw)
        if response.signature:
            self.signature = from_wire(response.signature)
            self.max_decoded_bytes = response.max_decoded_bytes
            if response.HasField("shared_memory"):
                memory = SharedMemory.open(response.shared_memory)
                self._memory = memory and memory.mapped()
                self._wake_sender.set()
        self.waiting_for = response.waiting_for
        self.jam = response.jam
        self._announced.extend(response.deliveries)
        self.is_behind &= not data and not response.deliveries
        while self._announced:
            delivery = self._announced[0]
            if self._memory and delivery.HasField("slot"):
                self._arrive(self._memory.view(delivery.slot, delivery.size), self._memory)
                continue
            if not data:
                return
            missing = delivery.size - self._pieces_size
            piece = data[:missing]
            data = data[missing:]
            if len(piece) < missing:
                self._pieces.append(piece)
                self._pieces_size += len(piece)
                return
            payload = b"".join((*self._pieces, piece)) if self._pieces else piece
            self._pieces = []
            self._pieces_size = 0
            self._arrive(payload)

    def _arrive(self, payload: bytes | memoryview, memory: SharedMemory | None = None) -> None:
        delivery = self._announced.popleft()
        self.arrivals.append(Arrival(self, self._received, delivery, payload, memory))
        self._received += 1
