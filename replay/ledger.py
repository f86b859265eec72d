"""A table's accounting: its items, who wrote each, and how many were delivered or dropped."""

from collections import Counter
from dataclasses import dataclass, field

from ..core.errors import RefusedError
from ..core.protocol import FORMER_PRODUCERS
from ..core.shared_memory import NO_SLOT, PLACEHOLDER

DELIVERED = "delivered"
"""An item's outcome is either this or the reason why it was dropped."""
DROP_REASONS = ("evicted", "full", "age", "lag", "corrupt", "unsent")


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
    """A name under which the ledger counts trajectories. Several writers may share one."""

    name: str
    account: Account = field(default_factory=Account)
    open_writers: int = 0
    author: "WriterAccount | None" = None
    """The items that other producers' writers have sent under this name share this author."""


@dataclass(slots=True, eq=False)
class WriterAccount:
    """A writer's counts across its reconnects. `accepted` tells it where to resume."""

    producer: Producer
    accepted: int = 0
    dropped: dict[str, int] = field(default_factory=dict)


class Ledger:
    """The accounts of one table, by producer."""

    def __init__(self, max_producers: int) -> None:
        self.producers: dict[str, Producer] = {}
        self.former = Producer(FORMER_PRODUCERS)
        self.refused: Counter[str] = Counter()
        self.sampled = 0
        self._max_producers = max_producers

    def producer(self, name: str) -> Producer:
        if name == FORMER_PRODUCERS:
            return self.former
        if name not in self.producers:
            if len(self.producers) >= self._max_producers:
                self._merge_idle_producer()
            self.producers[name] = Producer(name)
        return self.producers[name]

    def author_named(self, name: str) -> WriterAccount:
        """Returns the author of an item whose offer names its own producer."""
        producer = self.producer(name)
        producer.author = producer.author or WriterAccount(producer)
        return producer.author

    def count_unsent(self, name: str, count: int) -> None:
        """Counts trajectories that their producer dropped before it could send them."""
        account = self.producer(name).account
        account.accepted += count
        account.dropped["unsent"] += count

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
        idle.name = FORMER_PRODUCERS
        idle.account = self.former.account

    def accept(self, author: WriterAccount) -> None:
        author.accepted += 1
        author.producer.account.accepted += 1

    def record_outcome(self, author: WriterAccount, outcome: str) -> None:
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
    """One trajectory in a table. The server never decodes its payload."""

    author: WriterAccount
    size: int
    steps: int
    policy_version: int
    priority: float
    chunks: tuple[bytes | memoryview, ...] = ()
    """The payload as it arrived. Joining it would cost a copy and a large allocation."""
    wants_slot: bool = False
    slot: int = NO_SLOT
    """The item's slot in shared memory. `chunks` is then a view of it, valid until reuse."""
    key: int = 0
    inserted_at: float = 0.0
    draws: int = 0
    """The number of times it was sampled, not counting draws that were requeued."""
    leases: int = 0
    """The number of those draws that readers have not acknowledged yet."""
    unsent: int = 0
    """The number of draws that are not sent yet, and so still need the payload."""
    redelivered: bool = False
    outcome: str = ""
    """The outcome is set once, when the ledger counts the item as delivered or dropped."""

    @property
    def stream_size(self) -> int:
        """Returns the bytes that the item takes in a Write stream."""
        return self.size if self.slot == NO_SLOT else len(PLACEHOLDER)


@dataclass(slots=True)
class Usage:
    """The bytes, steps and count of a set of items, to compare with a table's bounds."""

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
