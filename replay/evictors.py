"""Evictors choose which queued item makes room for a new one."""

from dataclasses import dataclass, field

from .config import OnFull
from .item import Item
from .ranking import Index, Ordered, Ranking


class Evictor(Index):
    def victim(self) -> int:
        """The key to drop next. The table is not empty."""
        raise NotImplementedError

    def spares(self, victim: Item, newcomer: Item) -> bool:
        """Whether the newcomer should be dropped instead."""
        return False


class Oldest(Ordered, Evictor):
    def __init__(self) -> None:
        super().__init__(lambda _: 0)

    def victim(self) -> int:
        return self.first()


class LowestPriority(Ordered, Evictor):
    def __init__(self) -> None:
        super().__init__(lambda item: item.priority)

    def reprioritize(self, item: Item) -> None:
        self.add(item)

    def victim(self) -> int:
        return self.first()

    def spares(self, victim: Item, newcomer: Item) -> bool:
        return newcomer.priority < victim.priority


@dataclass(slots=True)
class _Share:
    keys: Ranking = field(default_factory=Ranking)
    bytes: int = 0


class FairShare(Evictor):
    """Takes the oldest item of the producer that has most bytes queued."""

    def __init__(self, overhead: int) -> None:
        self._overhead = overhead
        self._shares: dict[int, _Share] = {}
        self._largest = Ranking()

    def add(self, item: Item) -> None:
        owner = id(item.author.producer)
        if owner not in self._shares:
            self._shares[owner] = _Share()
        share = self._shares[owner]
        share.keys.put(item.key, 0)
        share.bytes += item.size + self._overhead
        self._largest.put(owner, -share.bytes)

    def remove(self, item: Item) -> None:
        owner = id(item.author.producer)
        share = self._shares[owner]
        share.keys.remove(item.key)
        share.bytes -= item.size + self._overhead
        if share.keys:
            self._largest.put(owner, -share.bytes)
        else:
            del self._shares[owner]
            self._largest.remove(owner)

    def victim(self) -> int:
        return self._shares[self._largest.first()].keys.first()


def make_evictor(policy: OnFull, overhead: int) -> Evictor | None:
    match policy:
        case "drop-oldest":
            return Oldest()
        case "drop-lowest-priority":
            return LowestPriority()
        case "fair-share":
            return FairShare(overhead)
        case "block" | "drop-newest":
            return None
