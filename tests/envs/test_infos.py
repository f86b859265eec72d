import numpy as np
import pytest
import support

from headrace.envs.conversion import numbers_in
from headrace.runs.progress import EpisodeMeans


@pytest.mark.parametrize("processes", [0, 2])
def test_only_the_numbers_of_the_last_info_are_kept(make, processes):
    env = make("toy_envs:Shop-v0", 3, args={"days": 2}, processes=processes)
    first, last = (support.act(env, 0, 1, 1).episodes for _ in range(2))
    assert not first
    expected = {i: {"sold": n, "open": 1, "cost/day": 2} for i, n in enumerate((0, 2, 2))}
    assert {episode.copy: episode.info for episode in last} == expected


def test_a_vector_environments_info_is_read_by_row():
    info = {"won": np.array([0, 5]), "_won": np.array([False, True]), "a": {"b": np.arange(2)}}
    assert [numbers_in(info, row) for row in (0, 1)] == [{"a/b": 0}, {"won": 5, "a/b": 1}]


def test_an_endless_info_and_ever_new_names_are_bounded(caplog):
    endless = {"n": 1, "huge": 10**400}
    endless["again"] = endless
    assert len(numbers_in(endless)) == 4
    means = EpisodeMeans(window=None)
    means.add({f"order {n}": n, "episode_length": n} for n in range(1000))
    assert len(means.means()) == 65
    assert means.means()["episode_length"] == 499.5
    assert caplog.text.count("Only 64 names") == 1
