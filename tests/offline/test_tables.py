"""CSV and Parquet tables as datasets: how they are read, and how rows become episodes."""

import gzip
import os

import numpy as np
import pandas
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from headrace.api.settings import SettingsConverter
from headrace.core.errors import ConfigError
from headrace.core.objects import using
from headrace.envs.conversion import Conversion
from headrace.envs.describe import describe
from headrace.offline import table_store
from headrace.offline.config import DataConfig
from headrace.offline.dataset import open_dataset
from headrace.offline.tables import connect

COLUMNS = {"episode": "run", "observations": ["x", "y"], "actions": "u", "reward": "r"}
CLEAN = "run,x,y,u,r\n1,0.5,1200.0,10.5,-1.0\n1,1.5,1300.0,20.5,-2.0\n2,2.5,1400.0,30.5,-3.0\n"
EPISODES = [([0.5, 1.5, 1.5], [10.5, 20.5], [-1, -2]), ([2.5, 2.5], [30.5], [-3])]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def table(folder, text, name="log.csv", **settings):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return opened(folder / name, **settings)


def opened(path, **settings):
    return open_dataset(DataConfig(path=str(path), **COLUMNS | settings))


def episodes_of(dataset, spaces=None):
    return [dataset.read(number, spaces or dataset.spaces()) for number in range(dataset.episodes)]


def contents(dataset):
    """Each episode's first observation column, its actions in the log's units, and its rewards."""
    in_units = Conversion(dataset.spaces()).batched_actions
    return [
        (
            episode.observations["observation"][:, 0].tolist(),
            in_units(episode.actions).ravel().tolist(),
            episode.rewards.tolist(),
        )
        for episode in episodes_of(dataset)
    ]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.upper().replace(",", " ,\t", 4).replace("\n", "\r\n"), {}),
        ("Plant 3, March\n\n" + GERMAN.replace("1200", "1.200") + ";;;;\n \n", {}),
        ("Report,,,,\n,,,,\n" + CLEAN.replace("1200.0", '"1,200"').replace("-", "\u2212"), {}),
        (CLEAN.replace("r\n", "r\n,°C,m/s2,%,-\n").encode("latin-1"), {"encoding": "latin-1"}),
        (CLEAN.replace(",", "\t").encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(CLEAN.encode()), {}),
    ],
    ids=["clean", "windows", "german", "spreadsheet", "units", "utf-16", "gzip"],
)
def test_a_file_as_people_save_it_is_read_as_the_clean_one(tmp_path, text, settings):
    dataset = table(tmp_path, text, max_lost=0.3, **settings)
    assert contents(dataset) == EPISODES
    assert episodes_of(dataset)[0].observations["observation"][:2, 1].tolist() == [1200, 1300]


@pytest.mark.parametrize(
    ("text", "settings", "said"),
    [
        ("Title\n\n" + CLEAN.replace("20.5", "20 %"), {}, "line 5, column 'u': '20 %' is not a n"),
        (CLEAN.replace("1.5", ""), {}, "1 of the 3 rows .* line 3, column 'x'.*max_lost"),
        (CLEAN.replace("20.5", "20,5"), {}, "line 3 has more cells"),
        (GERMAN.replace("20,5", "20.5"), {}, "line 2, column 'x'.*comma.*line 3, column 'u'"),
        ("run;x;y;u;r\n1;1;1,200;3;0\n", {}, r"line 2, column 'y'.*dataset\.decimal"),
        (CLEAN.replace("\n2,", "\n,"), {}, "line 4, column 'run'.* names no episode"),
        (CLEAN.replace("\n2,", "\n01/02/24,"), {"time": "run"}, "line 4, column 'run'.* time"),
        (CLEAN + "3,1,1,1,1\n" * 9 + "Sum,13.5,3909,70.5,3", {}, "line 14.* row of totals"),
        (CLEAN.replace("y", "x"), {}, "'x' as column 2 and as column 3"),
        (CLEAN, {"actions": "uu"}, r"dataset\.actions: .* no column 'uu'\. Did you mean 'u'"),
        (CLEAN, {"actions": []}, "name its columns .* 'run', 'x', 'y', 'u', 'r'"),
        (CLEAN.encode("utf-16"), {}, r"dataset\.encoding"),
        ("run,x,y,u,r\n", {}, "no rows"),
    ],
)
def test_an_ambiguous_file_is_refused_at_its_line_and_column(tmp_path, text, settings, said):
    with pytest.raises(ConfigError, match=said):
        table(tmp_path, text, **settings)


@pytest.mark.parametrize(("decimal", "value"), [(",", 1.25), (".", 1250)])
def test_the_decimal_mark_can_be_set(tmp_path, decimal, value):
    dataset = table(tmp_path, "run;x;y;u;r\n1;1,250;0;3;0\n", decimal=decimal)
    assert contents(dataset)[0][0] == [value, value]


def test_names_and_paths_stay_text_and_nothing_is_downloaded(tmp_path):
    name = 'x\'); DROP TABLE "t"; -- {$path}'
    (tmp_path / "log's 1.csv").write_text("a glob would match this one")
    quoted = name.replace('"', '""')
    text = CLEAN.replace("x", f'"{quoted}"').replace("y", "U")
    dataset = table(tmp_path, text, "log's [1]*.csv", observations=[name, "U"])
    assert contents(dataset) == EPISODES
    with connect() as database:
        query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%known_extensions'"
        assert database.sql(query).fetchall() == [("false",), ("false",)]


def test_interleaved_and_unsorted_rows_are_put_in_order(tmp_path):
    header, first, second, third = CLEAN.splitlines()
    times = ("2024-01-31T09:30:00Z", "2024-01-31 00:00", "2024-01-31T10:00:00+01:00")
    rows = [f"{row},{time}" for row, time in zip((second, third, first), times, strict=True)]
    assert contents(table(tmp_path, "\n".join([f"{header},t", *rows]), time="t")) == EPISODES


@pytest.mark.parametrize("chunk_bytes", [1, 70, 10_000])
def test_flags_gaps_and_last_rows_end_episodes(tmp_path, monkeypatch, caplog, chunk_bytes):
    monkeypatch.setattr(table_store, "_BYTES_PER_CHUNK", chunk_bytes)
    rows = """x,u,done,cut
        0,.5,,
        1,.5,True,
        2,.5,0,0
        3,.5,0,1
        4,,,
        5,.5,0,0
        Bad,.5,0,0
        7,.5,0,0
        8,.5,1,0
        9,.5,1,0
        10,.5,0,0
        11,.5,0,0"""
    columns = {"observations": "x", "terminated": "done", "truncated": "cut", "missing": "bad"}
    dataset = table(tmp_path, rows, episode=None, reward=None, max_lost=0.1, **columns)
    found = episodes_of(dataset)
    seen = [episode.observations["observation"].ravel().tolist() for episode in found]
    assert seen == [[0, 1, 1], [2, 3, 4], [5, 5], [7, 8, 9, 9], [10, 11, 11]]
    assert [bool(each.terminated[-1]) for each in found] == [True, False, False, True, False]
    known = [each.with_known_end() for each in found]
    assert [each.truncated.tolist() for each in known[1:3] + known[4:]] == [[0, 1], [], [1]]
    assert [len(each.rewards) for each in known] == [2, 2, 0, 3, 1]
    assert (dataset.steps, dataset.has_rewards) == (10, False)
    assert "1 of the 11 rows" in caplog.text
    assert "line 8, column 'x': 'Bad'" in caplog.text


def test_one_long_episode_is_cut_into_parts_that_lose_no_step(tmp_path):
    text = "run,x,y,u,r\n" + "".join(f"1,{n},0,0.5,0\n" for n in range(1003))
    parts = [seen for seen, _, _ in contents(table(tmp_path, text))]
    assert len(parts) == 41
    assert [x for part in parts for x in part[:-1]] == list(range(1003))
    assert [part[-1] for part in parts[:-1]] == [part[0] for part in parts[1:]]


def test_a_folder_holds_csv_and_parquet_files_whose_episodes_stay_apart(tmp_path):
    (tmp_path / "a.CSV").write_text(CLEAN.replace("\n2,", "\n1,"))
    (tmp_path / "._a.csv").write_text("macOS leaves these")
    (tmp_path / "run=1").mkdir()
    frame = pandas.read_csv(tmp_path / "a.CSV")[:1].drop(columns="run")
    frame.to_parquet(tmp_path / "run=1" / "b.parquet")
    assert [rewards for _, _, rewards in contents(opened(tmp_path))] == [[-1, -2, -3], [-1]]


def test_a_dataframe_may_have_an_index_and_a_column_of_lists(tmp_path):
    (tmp_path / "log.csv").write_text(CLEAN)
    frame = pandas.read_csv(tmp_path / "log.csv").set_index("run")
    frame["state"] = list(frame[["x", "y"]].to_numpy())
    converter = SettingsConverter()
    ((_, settings),) = converter.convert({"dataset": {"path": frame}})
    with using(converter.objects):
        dataset = opened(settings["path"], observations="state")
    assert contents(dataset) == EPISODES
    assert dataset.spaces().observations["observation"].shape == (2,)
    with pytest.raises(ConfigError, match="Give it again"):
        opened(settings["path"])
    with pytest.raises(ConfigError, match="takes a path or a DataFrame"):
        converter.convert({"dataset": object()})


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        (["u"], Discrete(3, start=-1)),
        (["u", "on"], MultiDiscrete([3, 2], start=[-1, 0])),
        (["u", "percent"], Box(np.float32([-1, 0]), np.float32([1, 100]))),
    ],
)
def test_without_an_environment_the_actions_come_from_the_data(tmp_path, actions, space):
    text = "run,x,y,r,u,on,percent\n1,0,0,0,-1,true,0\n1,0,0,0,1.0,false,100\n"
    found = table(tmp_path, text, actions=actions).spaces()
    assert found == describe(Box(-np.inf, np.inf, (2,)), space, False)


def test_columns_fill_an_environments_spaces_in_order(tmp_path, caplog):
    dataset = table(tmp_path, CLEAN)
    seen = Dict([("b", Box(0, 9, (1,))), ("a", Discrete(2000, start=1000))])
    dataset.check(spaces := describe(seen, Box(0, 25, (1,)), False))
    assert (
        "line 4, column 'u': '30.5' is beyond the environment's range, from 0 to 25" in caplog.text
    )
    first, second = episodes_of(dataset, spaces)
    assert first.observations["observation.a"].ravel().tolist() == [200, 300, 300]
    assert first.actions["action"].ravel() == pytest.approx([-0.16, 0.64])
    assert second.actions["action"].item() == 1
    for observations, actions, said in (
        (seen, Box(-1, 1, (1,)), "line 2, column 'u'.* Convert the column"),
        (seen, Discrete(50), "line 2, column 'u': '10.5' is not a whole number from 0 to 49"),
        (Box(0, 1, (3,)), Discrete(2), r"dataset\.observations gives 2 numbers .* have 3"),
    ):
        with pytest.raises(ConfigError, match=said):
            dataset.check(describe(observations, actions, False))


def test_a_child_reads_what_its_parent_parsed_though_the_log_has_grown(tmp_path):
    parents = table(tmp_path, CLEAN)
    table_store.open_store.cache_clear()
    assert contents(table(tmp_path, CLEAN + "3,0,0,0,0\n")) == contents(parents) == EPISODES
