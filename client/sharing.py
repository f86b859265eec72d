"""What a writer's link knows of its table's shared memory."""

from collections import deque

from ..core.shared_memory import LARGEST_SHARED, NO_SLOT, SMALLEST_SHARED, TOKEN, SharedMemory
from ..proto import replay_pb2 as pb

_ITEM_OVERHEAD = 8192
"""More than a payload's header and the server's bookkeeping take."""


class Sharing:
    """`invites` may be called from any thread."""

    def __init__(self) -> None:
        self.memory: SharedMemory | None = None
        self._has_tried = self._has_failed = self._can_check_slots = False
        self._bytes_for_an_item = self._bytes_for_a_step = 0
        self._slots: deque[int] = deque()

    def begin_stream(self) -> None:
        self.memory = None
        self._has_tried = self._has_failed
        self._slots.clear()

    def hear(self, response: pb.WriteResponse) -> None:
        invitation = response.sharing
        if not self._has_tried and response.HasField("sharing"):
            self._has_tried = True
            self._can_check_slots = invitation.stamps_granted_slots
            self.memory = SharedMemory.open(invitation.memory)
        self._bytes_for_an_item = invitation.bytes_for_an_item
        self._bytes_for_a_step = invitation.bytes_for_a_step
        self._slots.extend(response.slots)

    def invites(self, size: int, steps: int) -> bool:
        """Whether arrays of this size are to go uncompressed."""
        most = min(max(self._bytes_for_an_item, steps * self._bytes_for_a_step), LARGEST_SHARED)
        return bool(self.memory) and SMALLEST_SHARED <= size <= most - _ITEM_OVERHEAD

    def place(self, payload: bytes | memoryview) -> bytes | memoryview | None:
        """Writes the next payload that asked for a slot. Returns what is then for the stream.

        Returns None if the stream must start again: the server has taken the slot back while this
        process stood still, or it cannot be written, as under `ulimit -f`.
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
        return TOKEN
