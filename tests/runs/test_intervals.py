"""A sweep's statistics, and which runs it compares."""

import dataclasses
import json
import math

import numpy as np
import pytest
from scipy import stats
from support import ROOT

from headrace.cli.status import show_ended
from headrace.runs.folder import CONFIG, EVALUATIONS, METRICS, write_summary
from headrace.runs.intervals import difference, estimate
from headrace.runs.progress import Summary
from headrace.runs.report.charts import sweep_chart
from headrace.runs.sweeps import (
    SWEEP,
    Group,
    SweepPlan,
    SweepRun,
    compare,
    describe_ranking,
    note_run,
    read_groups,
    read_plan,
)


@pytest.mark.parametrize("seeds", [2, 3, 5, 12])
def test_intervals_agree_with_scipy(seeds):
    one, other, third = np.random.default_rng(seeds).lognormal(size=(3, seeds))
    # Yuen's test against a constant is the interval of Tukey and McLaughlin.
    trimmed = stats.ttest_ind(one, np.zeros(seeds), equal_var=False, trim=0.25)
    assert estimate(one).value == pytest.approx(stats.trim_mean(one, 0.25))
    assert estimate(one)[1:] == pytest.approx(tuple(trimmed.confidence_interval()), rel=1e-3)
    welch = stats.ttest_ind(one, other, equal_var=False)
    steady, gap = np.ones(seeds), one.mean() - other.mean()
    for settings, level in (([one, other], 0.05), ([one, other, steady], 0.05 / 3)):
        margin = stats.t.isf(level / 2, math.floor(welch.df)) * gap / welch.statistic
        expected = (gap, gap - margin, gap + margin)
        assert difference(one, other, settings) == pytest.approx(expected, rel=1e-3)
    gap = difference(steady + 1, steady, [steady + 1, steady, third])
    error = math.sqrt(np.var(third, ddof=1) / 3 * 2 / seeds)
    assert gap.high - 1 == pytest.approx(stats.t.isf(0.05 / 6, 3 * seeds - 3) * error, rel=1e-3)


@pytest.mark.parametrize(("settings", "is_bimodal"), [(2, False), (8, False), (8, True)])
def test_the_best_of_equal_settings_is_seldom_called_better(settings, is_bimodal):
    random, wrong = np.random.default_rng(0), 0
    for _ in range(300):
        scores = random.normal(size=(settings, 3))
        scores = (scores > 0) + scores / 100 if is_bimodal else scores
        groups = [Group("", [], own.tolist(), 0, 0) for own in sorted(scores, key=sum)]
        wrong += "is better" in compare(groups[-1], groups[0], groups)
    assert wrong <= 0.06 * 300


@pytest.mark.parametrize(
    ("better", "worse", "verdict"),
    [
        ([9, 10, 11], [1, 2, 3], "The first is better, by 8 ("),
        ([500, 500, 500], [9, 9, 9], "The first is better, by 491 ("),
        ([500, 500, 500], [500, 500, 500], "They cannot be told apart: the difference"),
        ([4, 5, 6], [2, 3, 4], "They cannot be told apart: the difference"),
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


EVALUATED = {"eval": {"every_steps": 5}}
SUMMARY = Summary("done", 10, 2, 100, 0, 1.0, 10.0, 1000.0, None)


def add_runs(folder, name, scores, settings=EVALUATED, stage=0, state="finished"):
    """Each run has 1000 in training. With a score of None, its last evaluation is missing."""
    plan = SweepPlan(settings={}, seeds=3, grid={}, search={}, trials=0)
    (folder / SWEEP).write_text(plan.model_dump_json())
    for score in scores:
        seed = len(list(folder.iterdir()))
        (run := folder / f"{name}{seed}").mkdir()
        note_run(folder, SweepRun(name=run.name, changes={"x": name}, seed=seed, state=state))
        write_summary(run, dataclasses.replace(SUMMARY, stage=stage))
        (run / CONFIG).write_text(json.dumps(settings))
        (run / METRICS).write_text(json.dumps({"steps": 10, "mean_return": 1000}) + "\n")
        rows = [(1, 900)] + [(2, score)] * (score is not None)
        lines = (json.dumps({"steps": 5 * u, "updates": u, "mean_return": r}) for u, r in rows)
        (run / EVALUATIONS).write_text("\n".join(lines))


def test_a_sweep_ranks_and_plots_last_evaluations_and_names_the_runs_without_one(tmp_path, capsys):
    add_runs(tmp_path, "sound", [1, 2, 3])
    add_runs(tmp_path, "crashed", [None, None])
    add_runs(tmp_path, "lucky", [50, 60])
    add_runs(tmp_path, "lucky", [70], state="failed")
    groups = read_groups(tmp_path)
    assert [(g.name, g.scores, g.seeds) for g in groups] == [
        ("x=sound", [1, 2, 3], "3"),
        ("x=lucky", [50, 60], "2 of 3"),
    ]
    chart = sweep_chart(tmp_path, groups)
    assert chart.title == "Mean return in evaluation"
    assert chart.series[0].points[-1][2:] == (2, 1, 3)
    show_ended(tmp_path, as_json=True)
    status = json.loads(capsys.readouterr().out)
    assert [run["score"] for run in status["runs"]] == [1, 2, 3, None, None, 50, 60, None]
    assert "some of their seeds have no score" in status["ranking"][2]
    assert all(name in status["ranking"][3] for name in ("crashed", "lucky"))
    show_ended(tmp_path, as_json=False)
    assert "is a sweep, of which 8 runs have begun" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        (EVALUATED | {"algorithm": {"gamma": 0.5}}, "The first is better"),
        (EVALUATED | {"env": {"args": {"pay": 2}}}, "scored with different env.args"),
        (EVALUATED | {"env": {"wrappers": [{"type": "a:B"}]}}, "different env.wrappers"),
        ({"eval": {"every_steps": 5, "sample": True}}, "different eval.sample"),
        ({"eval": {"every_steps": None}}, "only one was scored by evaluation"),
    ],
)
def test_only_like_scores_get_a_verdict(tmp_path, other, verdict):
    add_runs(tmp_path, "a", [1, 2, 3])
    add_runs(tmp_path, "b", [11, 12, 13], other)
    assert verdict in describe_ranking(tmp_path, 8)[-1]


def test_runs_are_compared_on_the_task_of_their_evaluation_and_in_the_furthest_stage(tmp_path):
    for name, scores in (("a", [1, 2, 3]), ("b", [11, 12, 13])):
        evaluation = {"every_steps": 5, "env_args": {"pay": 1}}
        add_runs(tmp_path, name, scores, {"env": {"args": {"pay": name}}, "eval": evaluation}, 1)
    add_runs(tmp_path, "stuck", [99, 99, 99], stage=0)
    first, _, verdict, left_out = describe_ranking(tmp_path, 8)
    assert first.startswith("x=b: 12")
    assert "The first is better" in verdict
    assert "stuck" in left_out
