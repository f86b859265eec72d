"""Who wrote what, and what became of it."""

from collections import Counter

from ..core.errors import RefusedError

DELIVERED = "delivered"
"""The one fate that is not a drop. Every other fate is the reason for the drop."""
DROP_REASONS = ("evicted", "full", "age", "lag", "corrupt")
FORMER_PRODUCERS = "(former producers)"


class Account:
    __slots__ = ("accepted", "delivered", "dropped")

    def __init__(self) -> None:
        self.accepted = 0
        self.delivered = 0
        self.dropped: Counter[str] = Counter()

    def add(self, other: "Account") -> None:
        self.accepted += other.accepted
        self.delivered += other.delivered
        self.dropped.update(other.dropped)


class Producer:
    __slots__ = ("account", "name", "open_writers")

    def __init__(self, name: str) -> None:
        self.name = name
        self.account = Account()
        self.open_writers = 0


class Author:
    """One writer, across its reconnects. Its count of accepted items is what removes duplicates."""

    __slots__ = ("accepted", "dropped", "producer")

    def __init__(self, producer: Producer) -> None:
        self.producer = producer
        self.accepted = 0
        self.dropped: dict[str, int] = {}


class Ledger:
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
                self._retire_one()
            self.producers[name] = Producer(name)
        return self.producers[name]

    def _retire_one(self) -> None:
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

    def accept(self, author: Author) -> None:
        author.accepted += 1
        author.producer.account.accepted += 1

    def settle(self, author: Author, fate: str) -> None:
        if fate == DELIVERED:
            author.producer.account.delivered += 1
        else:
            author.producer.account.dropped[fate] += 1
            author.dropped[fate] = author.dropped.get(fate, 0) + 1

    def accounts(self) -> dict[str, Account]:
        everyone = (*self.producers.values(), self.former)
        return {p.name: p.account for p in everyone if p.account.accepted}

    def total(self) -> Account:
        total = Account()
        for account in self.accounts().values():
            total.add(account)
        return total
