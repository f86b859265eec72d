import tracemalloc
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables import fill, make_table

from headrace.replay.ledger import Item, WriterAccount
from headrace.replay.sampling import Ranking

DRAWS = 40_000
CHI_SQUARED_19_AT_ONE_IN_A_THOUSAND = 43.82


def chi_squared(counts, weights):
    expected = [DRAWS * weight / sum(weights) for weight in weights]
    return sum((seen - due) ** 2 / due for seen, due in zip(counts, expected, strict=True))


@pytest.mark.parametrize(("sampler", "exponent"), [("uniform", 0), ("prioritized", 0.6)])
def test_draws_come_as_often_as_their_probabilities_say(sampler, exponent):
    table = make_table(sampler=sampler, priority_exponent=exponent, max_items=20)
    items = fill(table, [100.0] * 57)[-20:]  # evictions have moved the slots about
    priorities = range(1, 21)
    table.set_priorities((item.key, p) for item, p in zip(items, priorities, strict=True))
    drawn = Counter(table.draw().item for _ in range(DRAWS))
    counts = [drawn[item] for item in items]
    assert sum(counts) == DRAWS
    limit = CHI_SQUARED_19_AT_ONE_IN_A_THOUSAND
    assert chi_squared(counts, [p**exponent for p in priorities]) < limit
    assert chi_squared(counts, [p ** (exponent + 0.1) for p in priorities]) > limit


def test_a_huge_priority_leaves_no_trace_once_it_is_lowered():
    table = make_table(sampler="prioritized")
    first, _, last = fill(table, [1e30, 0.0, 1e-9])
    table.set_priorities([(first.key, 0.0)])
    assert {table.draw()[:2] for _ in range(100)} == {(last, 1.0)}


@given(st.lists(st.tuples(st.integers(0, 9), st.none() | st.integers(0, 5)), max_size=200))
def test_a_ranking_finds_the_lowest_and_stays_small(changes):
    ranking, model = Ranking(), {}
    for key, rank in changes:
        if rank is not None:
            ranking.put(key, rank)
            model[key] = rank
        elif model.pop(key, None) is not None:
            ranking.remove(key)
        if model:
            assert ranking.first() == min(model, key=lambda k: (model[k], k))
        assert len(ranking._sorted) + len(ranking._heap) <= 24


@pytest.mark.parametrize(
    "settings",
    [
        {"on_full": "drop-oldest", "sampler": "lifo"},
        {"on_full": "drop-lowest-priority", "sampler": "prioritized"},
        {"on_full": "fair-share", "sampler": "uniform", "max_age_seconds": 9, "max_policy_lag": 9},
    ],
)
def test_the_overhead_charged_covers_what_an_item_really_costs(settings):
    table, size = make_table(max_bytes=3_000_000, **settings), 300
    author = WriterAccount(table.ledger.producer("p"))
    tracemalloc.start()
    try:
        for n in range(11_000):
            item = Item(author, size + n % 2, 1000 + n, 1000 + n, n * 1.5, (bytes(size),))
            table.clock.now = n * 1e-6
            table.reserve(item)
            table.commit(item)
            table.set_priorities([(item.key - n % 1000, n * 2.5)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert table.ledger.total().dropped["evicted"] > 5000
    assert 0.5 * table.used.bytes < peak < table.used.bytes
