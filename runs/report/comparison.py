"""The page of a sweep: its settings side by side, each over its seeds."""

import itertools
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from ...core.credentials import mask
from ..folder import METRICS
from ..progress import duration, figure, or_dash, whole
from ..sweeps import Group, compare, estimate, logger_failures, read_groups, read_sweep_runs
from .charts import Chart, Series, card
from .history import Point, read_history
from .markup import colour, swatched, tag
from .page import HOW_TO_USE, render_page
from .tables import table

_MOST_SHOWN = 8
_CURVE_POINTS = 80
_CURVE_RESAMPLES = 2000
_GUIDE = (
    "A run's score is its last evaluation, or else the mean return of its last 100 episodes; on a "
    "dataset, minus the held-out loss. IQM is the mean of the middle half of the seeds. Intervals "
    "hold 95% of bootstrap resamples, and with fewer than ten seeds they are too narrow. A run "
    "that ended early keeps its last value in the chart. "
)


def render_sweep(folder: Path) -> str:
    groups = read_groups(folder)
    shown = groups[:_MOST_SHOWN]
    runs = []
    for run in read_sweep_runs(folder).values():
        errors = (mask(run.error).strip(), *logger_failures(folder / run.name))
        runs.append((run.name, run.state, " ".join(text[-300:] for text in errors).strip()))
    sections = {
        "Scores": [_scores(groups)] if groups else [tag("p.note", "No run has finished yet.")],
        "Returns": _curves(folder, shown),
        "Differences": [table("different", ("settings", "verdict"), _pairs(shown))]
        * (len(shown) > 1),
        "Runs": [table("different", ("folder", "state", "error"), runs)],
    }
    sections = {heading: content for heading, content in sections.items() if content}
    return render_page(folder.resolve().name, None, sections, _GUIDE + HOW_TO_USE)


def _scores(groups: list[Group]) -> Element:
    rows = []
    for index, group in enumerate(groups):
        score = group.score
        interval = f"{figure(score.low)} to {figure(score.high)}" if len(group.runs) > 1 else ""
        rows.append(
            (
                swatched(group.name, colour(index)) if index < _MOST_SHOWN else group.name,
                figure(score.value),
                interval,
                "; ".join(map(figure, group.scores)),
                or_dash(whole, group.steps),
                or_dash(duration, group.seconds),
            )
        )
    headings = ("settings", "IQM", "95% interval", "each seed", "median steps", "median time")
    return table("different", headings, rows)


def _pairs(groups: list[Group]) -> list[tuple[str, str]]:
    pairs = itertools.combinations(groups, 2)
    return [(f"{one.name} against {other.name}", compare(one, other)) for one, other in pairs]


def _curves(folder: Path, groups: list[Group]) -> list[Element]:
    series = []
    for index, group in enumerate(groups):
        histories = (read_history(folder / run.name / METRICS) for run in group.runs)
        if curves := [c for history in histories if (c := history.figures.get("mean_return"))]:
            points = _aggregate(curves)
            series.append(Series(group.name, colour(index), points[-1].mean, points))
    chart = Chart("mean_return", "Mean return in training", "IQM over seeds, with its interval")
    return [tag("div.charts.tall", card(chart, series))] if series else []


def _aggregate(curves: list[list[Point]]) -> list[Point]:
    start = max(curve[0].steps for curve in curves)
    steps = np.linspace(start, max(curve[-1].steps for curve in curves), _CURVE_POINTS)
    values = [np.interp(steps, [p.steps for p in c], [p.mean for p in c]) for c in curves]
    columns = zip(steps.tolist(), np.transpose(values), strict=True)
    return [Point(at, 0, *estimate(column, _CURVE_RESAMPLES)) for at, column in columns]
