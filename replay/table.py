"""A bounded table. It is synchronous and takes its clock, so tests can drive it directly.

An item is reserved, then queued, then perhaps leased to a reader, and ends delivered or dropped. It
counts against the bounds from its reservation until it has ended and is no longer being sent.
"""

import enum
import math
import random
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..core.errors import ConfigError, format_bytes
from ..core.shared_memory import NO_SLOT
from ..core.signature import Signature
from .config import TableConfig
from .ledger import DELIVERED, Item, Ledger, Usage
from .sampling import Evictor, Index, Ordered, RatioLimiter, make_evictor, make_sampler
from .slots import Slots

# The bytes that an item costs beside its payload. A test checks them against a measurement.
_ITEM_BYTES = 512
_INDEX_BYTES = 256
# Credit that evicts may take only this fraction of a bound, or a flood would empty the queue.
_CREDIT_SHARE = 0.25


class Verdict(enum.Enum):
    GRANT = enum.auto()
    WAIT = enum.auto()
    DROP = enum.auto()


class Draw(NamedTuple):
    item: Item
    probability: float
    table_size: int


class Table:
    def __init__(
        self,
        name: str,
        config: TableConfig,
        ledger: Ledger,
        clock: Callable[[], float],
        rng: random.Random,
    ) -> None:
        self.name = name
        self.config = config
        self.ledger = ledger
        self.clock = clock
        self.max_steps = config.max_steps
        self.idle_steps: int | None = None
        """This shard's share of `max_steps`. It takes more only while a reader waits."""
        self.signature: Signature | None = None
        self.weights_version = 0
        self.limiter = RatioLimiter(config)
        self.slots = Slots(config)
        self.items: dict[int, Item] = {}
        """The items that are queued or leased, by key, oldest first."""
        # A random start keeps the keys of different shards apart.
        self.next_key = rng.getrandbits(62)
        self._policy = config.full_policy
        self._sample_limit = config.sample_limit
        self._queued_draws = 0

        self._sampler = make_sampler(config, rng)
        self._by_age = Ordered() if config.max_age_seconds else None
        expires_by_lag = config.max_policy_lag is not None
        self._by_version = Ordered(lambda item: item.policy_version) if expires_by_lag else None
        self._indexes: list[Index] = [
            i for i in (self._sampler, self._by_age, self._by_version) if i is not None
        ]
        self.overhead = _ITEM_BYTES + _INDEX_BYTES * (len(self._indexes) + config.evicts)
        self._evictor = make_evictor(self._policy, self.overhead)
        if self._evictor is not None:
            self._indexes.append(self._evictor)

        self.used = Usage(self.overhead)
        self.queued = Usage(self.overhead)
        self.reserved = Usage(self.overhead)
        self.leased = Usage(self.overhead)
        """The items that were drawn for the last time, and are not yet acknowledged."""
        if config.min_size * (self.overhead + 1) > config.max_bytes:
            raise ConfigError(
                f"Table {name!r} cannot hold min_size = {config.min_size:,} trajectories in "
                f"{format_bytes(config.max_bytes)}: each costs {self.overhead} bytes beside its "
                "payload. Raise its max_bytes."
            )

    # Writing

    def reserve(self, item: Item, wanted_batch: int = 0) -> Verdict:
        """Makes room for an offered item. `wanted_batch` is the draw a reader waits for."""
        is_starved = self.queued.items < self.config.min_size or not self._has_draws(wanted_batch)
        is_ahead = not self.limiter.may_insert(self.reserved.items + 1)
        if is_ahead and (not is_starved or self.reserved.items):
            return Verdict.WAIT
        if self.exceeded(self.used, item):
            verdict = self._make_room(item, wanted_batch)
            if verdict is not Verdict.GRANT:
                return verdict
        self.used.add(item)
        self.reserved.add(item)
        return Verdict.GRANT

    @property
    def is_at_step_share(self) -> bool:
        if not self.idle_steps or self._policy != "block":
            return False
        return self.used.steps >= self.idle_steps and self.queued.items >= self.config.min_size - 1

    def exceeded(self, usage: Usage, item: Item, share: float = 1) -> str:
        """Returns the name of the bound that `item` would break on top of `usage`, or ""."""
        size = usage.bytes + item.size + self.overhead
        return self._broken_bound(size, usage.steps + item.steps, usage.items + 1, share)

    def bound_below(self, draws: int, size: int, steps: int) -> str:
        """Returns the bound broken by enough items of this size to supply `draws`, or ""."""
        count = math.ceil(draws / self._sample_limit) if self._sample_limit else 1
        count = max(count, self.config.min_size)
        return self._broken_bound(count * (size + self.overhead), count * steps, count)

    def _broken_bound(self, size: int, steps: int, items: int, share: float = 1) -> str:
        if size > self.config.max_bytes * share:
            return "max_bytes"
        if self.max_steps and steps > self.max_steps * share:
            return "max_steps"
        if self.config.max_items and items > self.config.max_items * share:
            return "max_items"
        return ""

    def _make_room(self, item: Item, wanted_batch: int) -> Verdict:
        if self._evictor is None:
            return Verdict.WAIT if self._policy == "block" else Verdict.DROP
        if self.exceeded(self.leased, item):
            return Verdict.DROP
        if self.reserved.items and (
            wanted_batch or self.exceeded(self.reserved, item, _CREDIT_SHARE)
        ):
            return Verdict.WAIT
        victims = self._choose_victims(self._evictor, item)
        if isinstance(victims, Verdict):
            return victims
        for victim in victims:
            self._drop_queued(victim, "evicted")
        return Verdict.GRANT

    def _choose_victims(self, evictor: Evictor, item: Item) -> list[Item] | Verdict:
        """Returns the items to evict for `item`, or a verdict if evicting cannot make room."""
        left = Usage(self.overhead, self.used.bytes, self.used.steps, self.used.items)
        victims: list[Item] = []
        try:
            while len(victims) < self.queued.items:
                victim = self.items[evictor.victim()]
                if evictor.outranks(victim, item):
                    return Verdict.DROP
                if victim.unsent:  # its memory would not be freed yet
                    break
                left.remove(victim)
                if not self.exceeded(left, item):
                    return [*victims, victim]
                evictor.remove(victim)
                victims.append(victim)
            return Verdict.WAIT
        finally:
            for victim in reversed(victims):
                evictor.add(victim)

    def cancel(self, item: Item, writer_id: str = "") -> None:
        self.used.remove(item)
        self.reserved.remove(item)
        if item.slot != NO_SLOT:
            self.slots.quarantine(item, writer_id)

    def commit(self, item: Item) -> None:
        """Queues a reserved item, whose payload has arrived."""
        self.reserved.remove(item)
        item.key = self.next_key
        item.inserted_at = self.clock()
        self.next_key += 1
        if item.slot != NO_SLOT:
            self.slots.commit(item)
        self.items[item.key] = item
        self.ledger.accept(item.author)
        self.limiter.inserts += 1
        self._enqueue(item)

    def discard(self, item: Item) -> None:
        """Counts an item that was given the verdict DROP."""
        self.ledger.accept(item.author)
        self.ledger.record_outcome(item.author, "full")

    def restore(self, item: Item) -> None:
        """Queues an item that the ledger already counts as accepted, evicting where it must."""
        if self.exceeded(self.used, item) and self._make_room(item, 0) is not Verdict.GRANT:
            self.ledger.record_outcome(item.author, "evicted")
            return
        self.used.add(item)
        self.items[item.key] = item
        self._enqueue(item)

    # Reading

    def can_draw(self, count: int) -> bool:
        return (
            self.queued.items >= self.config.min_size
            and self._has_draws(count)
            and self.limiter.may_sample(count)
        )

    def _has_draws(self, count: int) -> bool:
        limit = self._sample_limit
        return not limit or self.queued.items * limit - self._queued_draws >= count

    def draw(self) -> Draw:
        key, probability = self._sampler.draw()
        item = self.items[key]
        draw = Draw(item, probability, self.queued.items)
        item.leases += 1
        item.unsent += 1
        item.draws += 1
        self._queued_draws += 1
        self.limiter.samples += 1
        if item.draws == self._sample_limit:
            self._dequeue(item)
            self.leased.add(item)
        return draw

    def note_sent(self, item: Item) -> None:
        """Notes that a draw no longer needs the item's payload."""
        item.unsent -= 1
        if item.outcome and not item.unsent:
            self._free(item)

    def acknowledge(self, item: Item) -> None:
        self.ledger.sampled += 1
        item.leases -= 1
        if not item.outcome and not item.leases and not self._is_queued(item):
            self.leased.remove(item)
            self._finish(item, DELIVERED)

    def requeue(self, item: Item) -> None:
        """Undoes a draw that its reader never acknowledged."""
        self.limiter.samples -= 1
        item.leases -= 1
        if not item.outcome:
            self._withdraw(item)
            item.draws -= 1
            item.redelivered = True
            self._enqueue(item)

    def reject(self, item: Item) -> None:
        """Drops an item that a reader could not decode."""
        self.limiter.samples -= 1
        item.leases -= 1
        if not item.outcome:
            self._withdraw(item)
            self._finish(item, "corrupt")

    def set_priorities(self, updates: Iterable[tuple[int, float]]) -> int:
        updated = 0
        for key, priority in updates:
            if item := self.items.get(key):
                item.priority = priority
                updated += 1
                if self._is_queued(item):
                    for index in self._indexes:
                        index.reprioritize(item)
        return updated

    def expire(self) -> int:
        """Drops what is too old. Returns how many items it dropped for their policy lag."""
        if self._by_age and self.config.max_age_seconds:
            cutoff = self.clock() - self.config.max_age_seconds
            while self.queued.items:
                item = self.items[self._by_age.first()]
                if item.inserted_at >= cutoff:
                    break
                self._drop_queued(item, "age")
        before = self.queued.items
        if self._by_version and self.config.max_policy_lag is not None:
            oldest = self.weights_version - self.config.max_policy_lag
            while self.queued.items:
                item = self.items[self._by_version.first()]
                if item.policy_version >= oldest:
                    break
                self._drop_queued(item, "lag")
        return before - self.queued.items

    # Moving between states

    def _is_queued(self, item: Item) -> bool:
        return item.draws != self._sample_limit

    def _enqueue(self, item: Item) -> None:
        self.queued.add(item)
        self._queued_draws += item.draws
        for index in self._indexes:
            index.add(item)

    def _dequeue(self, item: Item) -> None:
        self.queued.remove(item)
        self._queued_draws -= item.draws
        for index in self._indexes:
            index.remove(item)

    def _withdraw(self, item: Item) -> None:
        if self._is_queued(item):
            self._dequeue(item)
        else:
            self.leased.remove(item)

    def _drop_queued(self, item: Item, reason: str) -> None:
        self._dequeue(item)
        self._finish(item, reason)

    def _finish(self, item: Item, outcome: str) -> None:
        item.outcome = outcome
        del self.items[item.key]
        self.ledger.record_outcome(item.author, outcome)
        if not item.unsent:
            self._free(item)

    def _free(self, item: Item) -> None:
        self.used.remove(item)
        item.chunks = ()  # a snapshot in progress may still refer to the item
        if item.slot != NO_SLOT:
            self.slots.free(item)
