"""Every policy and sampler against a model that keeps plain lists and searches them."""

from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from tables import make_table

from headrace.replay.ledger import Item, WriterAccount
from headrace.replay.table import Verdict

POLICIES = ["block", "drop-oldest", "drop-newest", "drop-lowest-priority", "fair-share"]
SAMPLERS = ["fifo", "lifo", "uniform", "prioritized"]
MAX_BYTES = 12_000
index = st.integers(0, 100)
priorities = st.sampled_from([0.0, 0.5, 1.0, 3.0])


@dataclass(eq=False)
class Entry:
    item: Item
    producer: str
    cost: int
    steps: int
    version: int
    priority: float
    inserted_at: float = 0
    draws: int = 0
    outcome: str = ""


class TableMachine(RuleBasedStateMachine):
    policy = sampler = None

    @initialize(
        max_items=st.sampled_from([None, 3, 8]),
        max_steps=st.sampled_from([None, 12]),
        limit=st.sampled_from([1, 1, 3, None]),
        max_lag=st.sampled_from([None, 1]),
        max_age=st.sampled_from([None, 2.5]),
        min_size=st.sampled_from([1, 2]),
    )
    def configure(self, max_items, max_steps, limit, max_lag, max_age, min_size):
        if limit is None and (self.policy == "block" or self.sampler in ("fifo", "lifo")):
            limit = 2
        self.table = make_table(
            **{"on_full": self.policy, "sampler": self.sampler, "priority_exponent": 2},
            **{"max_bytes": MAX_BYTES, "max_items": max_items, "max_steps": max_steps},
            **{"max_times_sampled": limit, "max_policy_lag": max_lag, "max_age_seconds": max_age},
            min_size=min_size,
        )
        self.bounds = (MAX_BYTES, max_steps or 10**9, max_items or 10**9)
        self.limit, self.max_lag, self.max_age, self.min_size = limit, max_lag, max_age, min_size
        self.authors = {name: WriterAccount(self.table.ledger.producer(name)) for name in "abc"}
        self.reserved, self.accepted, self.leases, self.unsent = [], [], [], []

    def queued(self):
        return [e for e in self.accepted if not e.outcome and e.draws != self.limit]

    def held(self):
        return {*self.reserved, *self.unsent, *(e for e in self.accepted if not e.outcome)}

    @staticmethod
    def usage(entries):
        return sum(e.cost for e in entries), sum(e.steps for e in entries), len(entries)

    def fits(self, entries, share=1):
        return all(a <= b * share for a, b in zip(self.usage(entries), self.bounds, strict=True))

    def victim(self, queued):
        if self.policy == "drop-lowest-priority":
            return min(queued, key=lambda e: e.priority)
        if self.policy == "drop-oldest":
            return queued[0]
        # Which of two equal producers pays is not promised, so this copies the table's choice.
        shares = [[e for e in queued if e.producer == name] for name in "abc"]
        largest = min(
            filter(None, shares), key=lambda s: (-self.usage(s)[0], id(s[0].item.author.producer))
        )
        return largest[0]

    def expected_verdict(self, new):
        if self.fits({*self.held(), new}):
            return Verdict.GRANT
        if self.policy in ("block", "drop-newest"):
            return Verdict.WAIT if self.policy == "block" else Verdict.DROP
        out = [e for e in self.accepted if not e.outcome and e.draws == self.limit]
        if not self.fits({*out, new}):
            return Verdict.DROP
        if self.reserved and not self.fits({*self.reserved, new}, share=0.25):
            return Verdict.WAIT
        victims = set()
        while not self.fits({*self.held(), new} - victims):
            if not (queued := [e for e in self.queued() if e not in victims]):
                return Verdict.WAIT
            victim = self.victim(queued)
            if self.policy == "drop-lowest-priority" and new.priority < victim.priority:
                return Verdict.DROP
            if victim in self.unsent:
                return Verdict.WAIT
            victims.add(victim)
        for victim in victims:
            victim.outcome = "evicted"
        return Verdict.GRANT

    @rule(
        offers=st.lists(
            st.tuples(
                st.sampled_from("abc"),
                st.sampled_from([1, 50, 700, 4000, 10_000]),
                st.integers(1, 4),
                st.integers(0, 2),
                priorities,
            ),
            min_size=1,
            max_size=4,
        ),
        arrives=st.sampled_from([True, True, True, False]),
    )
    def offer(self, offers, arrives):
        table = self.table
        for producer, size, steps, lag, priority in offers:
            version = max(0, table.weights_version - lag)
            item = Item(self.authors[producer], size, steps, version, priority, (b"payload",))
            new = Entry(item, producer, size + table.overhead, steps, version, priority)
            verdict = table.reserve(item)
            assert verdict is self.expected_verdict(new)
            if verdict is Verdict.DROP:
                table.discard(item)
                new.outcome = "full"
                self.accepted.append(new)
            elif verdict is Verdict.GRANT:
                self.reserved.append(new)
                if arrives:
                    self.end_reservation(len(self.reserved) - 1, arrives)

    @precondition(lambda self: self.reserved)
    @rule(which=index, arrives=st.booleans())
    def end_reservation(self, which, arrives):
        entry = self.reserved.pop(which % len(self.reserved))
        if arrives:
            self.table.commit(entry.item)
            entry.inserted_at = self.table.clock.now
            self.accepted.append(entry)
        else:
            self.table.cancel(entry.item)

    @rule(count=st.integers(1, 3))
    def draw(self, count):
        queued = self.queued()
        draws_left = sum((self.limit or 10**9) - e.draws for e in queued)
        possible = len(queued) >= self.min_size and draws_left >= count
        assert self.table.can_draw(count) == possible
        for _ in range(count * possible):
            queued, drawn = self.queued(), self.table.draw()
            weights = {
                "fifo": [e is queued[0] for e in queued],
                "lifo": [e is queued[-1] for e in queued],
                "uniform": [1] * len(queued),
                "prioritized": [e.priority**2 for e in queued],
            }[self.sampler]
            weights = weights if any(weights) else [1] * len(queued)
            position = [e.item for e in queued].index(drawn.item)
            assert 0 < drawn.probability == pytest.approx(weights[position] / sum(weights))
            assert drawn.table_size == len(queued)
            queued[position].draws += 1
            self.leases.append(queued[position])
            self.unsent.append(queued[position])

    @rule()
    def send(self):
        for entry in self.unsent:
            assert entry.item.chunks == (b"payload",)
            self.table.note_sent(entry.item)
        self.unsent.clear()

    @precondition(lambda self: self.leases)
    @rule(which=index, how=st.sampled_from(["acknowledge", "acknowledge", "requeue", "reject"]))
    def end_lease(self, which, how):
        entry = self.leases.pop(which % len(self.leases))
        if self.unsent.count(entry) > self.leases.count(entry):
            self.unsent.remove(entry)
            self.table.note_sent(entry.item)
        getattr(self.table, how)(entry.item)
        if entry.outcome:
            return
        if how == "reject":
            entry.outcome = "corrupt"
        elif how == "requeue":
            entry.draws -= 1
        elif entry.draws == self.limit and entry not in self.leases:
            entry.outcome = "delivered"

    @precondition(lambda self: any(e.outcome != "full" for e in self.accepted))
    @rule(which=index, priority=priorities)
    def set_priority(self, which, priority):
        keyed = [e for e in self.accepted if e.outcome != "full"]
        entry = keyed[which % len(keyed)]
        assert self.table.set_priorities([(entry.item.key, priority)]) == (not entry.outcome)
        entry.priority = priority

    @rule(seconds=st.integers(0, 2), versions=st.integers(0, 1))
    def pass_time(self, seconds, versions):
        table = self.table
        table.clock.now += seconds
        table.weights_version += versions
        table.expire()
        for entry in self.queued():
            if self.max_age and table.clock.now - entry.inserted_at > self.max_age:
                entry.outcome = "age"
            elif self.max_lag and table.weights_version - entry.version > self.max_lag:
                entry.outcome = "lag"

    @invariant()
    def holds_what_the_model_holds_within_the_bounds(self):
        table = self.table
        assert list(table.items.values()) == [e.item for e in self.accepted if not e.outcome]
        for usage, entries in ((table.used, self.held()), (table.queued, self.queued())):
            assert (usage.bytes, usage.steps, usage.items) == self.usage(entries)
        assert self.fits(self.held())
        gone = (e for e in self.accepted if e.outcome != "full" and e not in self.held())
        assert not any(entry.item.chunks for entry in gone)

    @invariant()
    def accounts_for_every_item_by_producer(self):
        for name, author in self.authors.items():
            outcomes = Counter(e.outcome for e in self.accepted if e.producer == name)
            account = author.producer.account
            assert account.accepted == author.accepted == outcomes.total()
            outcomes.pop("", None)
            assert account.delivered == outcomes.pop("delivered", 0)
            assert dict(account.dropped) == author.dropped == dict(outcomes)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("policy", POLICIES)
def test_the_table_behaves_as_the_model(policy, sampler):
    machine = type("Machine", (TableMachine,), {"policy": policy, "sampler": sampler})
    run_state_machine_as_test(machine, settings=settings(max_examples=30, stateful_step_count=40))
