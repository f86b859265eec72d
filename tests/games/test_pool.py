import math
import random
from collections import Counter

import pytest

from headrace.learner.pool import Pool, performance_rating


def test_the_rating_is_elos():
    games = [(100.0, 1.0)] * 7500 + [(100.0, 0.0)] * 2500
    assert performance_rating(games) == pytest.approx(100 + 400 * math.log10(3), abs=0.2)
    assert 1000 < performance_rating([(0.0, 1.0)] * 400) < 1200


def test_the_rating_does_not_depend_on_which_opponents_were_drawn():
    generator = random.Random(0)
    for opponents in ([0.0, 500.0], [400.0, 800.0, 900.0]):
        drawn = generator.choices(opponents, k=20_000)
        games = [(r, float(generator.random() < 1 / (1 + 10 ** ((r - 600) / 400)))) for r in drawn]
        assert performance_rating(games) == pytest.approx(600, abs=10)


def test_hard_members_are_drawn_most_and_the_easiest_makes_room():
    pool = Pool(size=3)
    for number in (0, 1, 2):
        pool.add(number, f"weights {number}")
    pool.note([(0, 1.0), (1, 0.0), (2, 1.0), (2, 1.0), (2, 0.0), (99, 0.0)] * 200)
    generator = random.Random(0)
    drawn = Counter(pool.draw(generator) for _ in range(3000))
    assert drawn[1] > 4 * drawn[2] > 16 * drawn[0] > 0

    pool.add(3, "weights 3")
    assert list(pool.members) == [0, 1, 3]  # the first is easier still, but anchors the ratings
    assert pool.members[3].rating == pool.rating > 0
