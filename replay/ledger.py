"""Who wrote what, and what became of it."""

from collections import Counter
from dataclasses import dataclass, field

from ..core.errors import RefusedError
from ..core.shared_memory import NO_SLOT, PLACEHOLDER

DELIVERED = "delivered"
"""The one fate that is not a drop. Every other fate is the reason for the drop."""
DROP_REASONS = ("evicted", "full", "age", "lag", "corrupt")
_FORMER_PRODUCERS = "(former producers)"


@dataclass(slots=True, eq=False)
class Account:
    accepted: int = 0
    delivered: int = 0
    dropped: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Account") -> None:
        self.accepted += other.accepted
        self.delivered += other.delivered
        self.dropped.update(other.dropped)


@dataclass(slots=True, eq=False)
class Producer:
    name: str
    account: Account = field(default_factory=Account)
    open_writers: int = 0


@dataclass(slots=True, eq=False)
class Author:
    producer: Producer
    accepted: int = 0
    dropped: dict[str, int] = field(default_factory=dict)


class Ledger:
    def __init__(self, max_producers: int) -> None:
        self.producers: dict[str, Producer] = {}
        self.former = Producer(_FORMER_PRODUCERS)
        self.refused: Counter[str] = Counter()
        self.sampled = 0
        self._max_producers = max_producers

    def producer(self, name: str) -> Producer:
        if name == _FORMER_PRODUCERS:
            return self.former
        if name not in self.producers:
            if len(self.producers) >= self._max_producers:
                self._merge_idle_producer()
            self.producers[name] = Producer(name)
        return self.producers[name]

    def _merge_idle_producer(self) -> None:
        idle = next((p for p in self.producers.values() if not p.open_writers), None)
        if idle is None:
            self.refused["producers"] += 1
            raise RefusedError(
                f"The table already has {self._max_producers} producers connected. "
                "Raise replay.max_producers, or let writers share a producer name."
            )
        del self.producers[idle.name]
        self.former.account.add(idle.account)
        idle.name = _FORMER_PRODUCERS
        idle.account = self.former.account

    def accept(self, author: Author) -> None:
        author.accepted += 1
        author.producer.account.accepted += 1

    def record_outcome(self, author: Author, outcome: str) -> None:
        if outcome == DELIVERED:
            author.producer.account.delivered += 1
        else:
            author.producer.account.dropped[outcome] += 1
            author.dropped[outcome] = author.dropped.get(outcome, 0) + 1

    def accounts(self) -> dict[str, Account]:
        everyone = (*self.producers.values(), self.former)
        return {p.name: p.account for p in everyone if p.account.accepted}

    def total(self) -> Account:
        total = Account()
        for account in self.accounts().values():
            total.add(account)
        return total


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
    inserted_at: float = 0.0
    draws: int = 0
    """How often it has been sampled, not counting draws that came back."""
    leases: int = 0
    """How many of those draws are unacknowledged."""
    unsent: int = 0
    """How many are still to be sent, and so need the payload."""
    redelivered: bool = False
    outcome: str = ""
    """Set once, when the ledger counts it as delivered or dropped."""

    @property
    def stream_size(self) -> int:
        """What it takes of a Write stream's data."""
        return self.size if self.slot == NO_SLOT else len(PLACEHOLDER)


@dataclass(slots=True)
class Usage:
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
