"""One reader's stream: its demand, what it holds, and what is still to be sent to it."""

from collections import deque
from collections.abc import Callable

from ..core.errors import RefusedError
from ..core.framing import pack, take_bytes
from ..core.shared_memory import NO_SLOT
from ..core.signature import to_wire
from ..proto import replay_pb2 as pb
from .item import Item
from .table import Draw, Table

MAX_LEASES = 32_768
_RESPONSE_BYTES = 2_000_000
_DELIVERIES_PER_RESPONSE = 2048


class Outlet:
    def __init__(self, table: Table, opening: pb.ReadOpen, wake: Callable[[], None]) -> None:
        self.reader_id = opening.reader_id
        self.wake = wake
        self.batch_size = opening.batch_size
        self.partial = opening.partial
        self.demand = 0
        self.shares_memory = False
        self.ended: Exception | None = None
        """Why the server ended this stream."""
        self.cut_off_at: float | None = None
        self._table = table
        self._dealt = self._acknowledged = opening.received
        self._corrupt = 0
        self._leases: dict[int, Item] = {}
        self._unsent: deque[Draw] = deque()
        self._unsent_data: deque[bytes | memoryview] = deque()
        self._told_signature = False
        self._explanation = self._told = ("", pb.JAM_NONE)

    def take_over(self, earlier: "Outlet") -> None:
        """Keeps what the reader received on its earlier stream, and returns the rest."""
        self._leases, self._corrupt = earlier.hand_over(received=self._dealt)
        self._acknowledged = min(self._leases, default=self._dealt)

    def hand_over(self, received: int) -> tuple[dict[int, Item], int]:
        """The leases of what was received, and the count of corrupt ones. Releases the rest."""
        kept = {n: self._leases.pop(n) for n in list(self._leases) if n < received}
        self.release()
        return kept, self._corrupt

    def hear(self, request: pb.ReadRequest) -> None:
        if request.acknowledged > self._dealt - len(self._unsent):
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
        return self.demand - self._dealt if self.needs() else 0

    def needs(self) -> int:
        """How many draws it takes at once, which is none when its demand is met."""
        # The rest of a batch, so that one with a corrupt member or a cut stream is made whole.
        rest = self.batch_size - (self._dealt - self._corrupt) % self.batch_size
        count = min(1 if self.partial else rest, self.demand - self._dealt)
        full = self._dealt - self._acknowledged + count > MAX_LEASES
        return 0 if full or self.cut_off_at is not None else max(count, 0)

    def deal(self, count: int) -> None:
        for _ in range(count):
            draw = self._table.draw()
            self._leases[self._dealt] = draw.item
            self._unsent.append(draw)
            self._dealt += 1
        self._explanation = self._told = ("", pb.JAM_NONE)
        self.wake()

    def explain(self, waiting_for: str, jammed: bool) -> None:
        jam = pb.JAM_NONE
        if jammed:
            alone = len(self._leases) >= self._table.out.items
            jam = pb.JAM_BY_THIS_READER if alone else pb.JAM_BY_READERS
        self._explanation = (waiting_for, jam)
        if self._explanation != self._told:
            self.wake()

    def next_response(self) -> bytes | None:
        response = pb.ReadResponse()
        if not self._unsent and not self._unsent_data:
            if self._explanation == self._told:
                return None
            response.waiting_for, response.jam = self._told = self._explanation
        if self._table.signature and not self._told_signature:
            response.signature.extend(to_wire(self._table.signature))
            response.max_decoded_bytes = self._table.config.max_decoded_bytes
            if invitation := self._table.slots.invitation(self._table.max_steps):
                response.shared_memory.CopyFrom(invitation.memory)
            self._told_signature = True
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
        """Returns all that is unacknowledged to the table."""
        for draw in self._unsent:
            self._table.note_sent(draw.item)
        for item in reversed(self._leases.values()):
            self._table.give_back(item)
        self._leases.clear()
        self._unsent.clear()
        self._unsent_data.clear()
