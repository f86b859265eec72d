import numpy as np
import pytest
from scipy import stats
from support import ROOT

from headrace.runs.sweeps import Group, compare, difference, estimate, read_groups, read_plan


def iqm(scores, axis):
    return stats.trim_mean(scores, 0.25, axis)


@pytest.mark.parametrize("seeds", [3, 5, 12])
def test_estimates_and_intervals_agree_with_scipy(seeds):
    one, other = np.random.default_rng(seeds).lognormal(size=(2, seeds))
    for ours, samples, statistic in (
        (estimate(one), [one], iqm),
        (difference(one, other), [one, other], lambda a, b, axis: iqm(a, axis) - iqm(b, axis)),
    ):
        theirs = stats.bootstrap(
            samples, statistic, n_resamples=50_000, method="percentile", random_state=1
        ).confidence_interval
        assert ours.value == pytest.approx(statistic(*samples, axis=0))
        assert ours[1:] == pytest.approx(tuple(theirs), abs=0.03 * (theirs.high - theirs.low))


@pytest.mark.parametrize(
    ("better", "worse", "verdict"),
    [
        ([9, 10, 11], [1, 2, 3], "The first is better, by 8 ("),
        ([1, 10, 11], [2, 3, 12], "They cannot be told apart: the difference"),
        ([9, 10], [1, 2], "They cannot be told apart with fewer than 3 seeds"),
    ],
)
def test_settings_are_told_apart_only_beyond_the_interval(better, worse, verdict):
    assert compare(*(Group("", s, s, 0, 0) for s in (better, worse))).startswith(verdict)


def test_a_stored_sweep_of_format_1_gives_the_same_scores():
    folder = ROOT / "tests/formats/sweep-1"
    assert read_plan(folder).grid == {"algorithm.gamma": [0.5, 0.99]}
    groups = read_groups(folder)
    assert [group.name for group in groups] == ["algorithm.gamma=0.5", "algorithm.gamma=0.99"]
    assert groups[1].scores == pytest.approx([45.46, 68.4, 53.21], abs=0.01)
