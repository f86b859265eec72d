"""A trajectory as the server sees it, and the room that trajectories take."""

from dataclasses import dataclass

from ..core.shared_memory import NO_SLOT, TOKEN
from .ledger import Author


@dataclass(slots=True, eq=False)
class Item:
    author: Author
    size: int
    steps: int
    policy_version: int
    priority: float
    chunks: tuple[bytes | memoryview, ...] = ()
    """The payload in the pieces in which it came: no joining copy, and no large allocation."""
    wants_slot: bool = False
    slot: int = NO_SLOT
    """Where it is in shared memory. `chunks` then shows that slot, which will be used again."""
    key: int = 0
    born: float = 0.0
    draws: int = 0
    """How often it has been sampled, not counting draws that came back."""
    leases: int = 0
    """How many of those draws are unacknowledged."""
    unsent: int = 0
    """How many are still to be sent, and so need the payload."""
    redelivered: bool = False
    fate: str = ""
    """Set once, when the ledger counts it as delivered or dropped."""

    @property
    def stream_size(self) -> int:
        """What it takes of a Write stream's data."""
        return self.size if self.slot == NO_SLOT else len(TOKEN)


@dataclass(slots=True)
class Load:
    overhead: int
    bytes: int = 0
    steps: int = 0
    items: int = 0

    def add(self, item: Item) -> None:
        self.bytes += item.size + self.overhead
        self.steps += item.steps
        self.items += 1

    def remove(self, item: Item) -> None:
        self.bytes -= item.size + self.overhead
        self.steps -= item.steps
        self.items -= 1
