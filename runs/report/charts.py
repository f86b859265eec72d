"""Charts as data. The page's script hands them to uPlot."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal, NamedTuple
from xml.etree.ElementTree import Element

from ...core.errors import format_bytes
from .. import progress
from .history import RATE, Point
from .markup import colour, swatched, tag
from .run import RunRecord

_MOST_COLUMNS = 48
_LABELS: dict[str, progress.Label] = {
    "number": progress.figure,
    "share": progress.percent,
    "bytes": format_bytes,
}
# By figure: its name, and the class of its colour. Work is at the bottom, waiting above it.
LEARNER = {
    "time/update": ("updating", "network"),
    "time/ranks": ("other ranks", "exchange"),
    "time/waiting": ("waiting for data", "idle"),
    "time/other": ("other", "rest"),
}
ACTORS = {
    "actor_time/inference": ("inference", "network"),
    "actor_time/environment": ("environment", "environment"),
    "actor_time/sending": ("sending", "exchange"),
    "actor_time/table_full": ("table full", "idle"),
    "actor_time/other": ("other", "rest"),
}


@dataclass(frozen=True)
class Chart:
    figure: str
    title: str
    note: str = ""
    unit: Literal["number", "share", "bytes"] = "number"
    includes: tuple[float, ...] = ()
    """Values that the axis reaches whatever the data."""
    warning: str = ""
    """The kind that is marked."""
    against: str = "steps"
    shows_stages: bool = False
    is_stacked: bool = False

    def show(self, value: float) -> str:
        return _LABELS[self.unit](value)


class Series(NamedTuple):
    name: str
    classes: str
    summary: float
    """What the legend shows until the pointer is on the chart."""
    points: Sequence[Point]


def card(chart: Chart, series: Sequence[Series], marks: Sequence[Element] = ()) -> Element:
    points = [point for each in series for point in each.points]
    low = min([*chart.includes, *(point.low for point in points)])
    # On a linear axis, a spike or a large start would flatten all the rest.
    is_log = low > 1e-100 and max(p.high for p in points) > 30 * median(p.mean for p in points)
    data: dict[str, Any] = {
        "against": chart.against,
        "unit": chart.unit,
        "includes": chart.includes,
        "log": is_log,
        "stacked": chart.is_stacked,
        "series": [_columns_of(chart, each.points) for each in series],
    }
    note = ", ".join(filter(None, (chart.note, "log scale" * is_log)))
    legend = (
        tag("li", tag("button", swatched(s.name, s.classes), tag("b", chart.show(s.summary))))
        for s in series
    )
    return tag(
        "figure",
        tag("figcaption", tag("h3", chart.title), tag("span.note", note)),
        tag("div.plot", *marks, role="img", aria_label=chart.title),
        tag("ul.legend", *legend),
        data_chart=json.dumps(data, separators=(",", ":")),
    )


def _columns_of(chart: Chart, points: Sequence[Point]) -> list[list[float]]:
    """x, mean, low and high. uPlot needs x to rise, and a resumed clock may step back."""
    rows = {float(f"{getattr(p, chart.against):.9g}"): p[2:] for p in points}
    places = sorted(rows)
    return [places, *([float(f"{rows[at][n]:.7g}") for at in places] for n in range(3))]


def line_chart(chart: Chart, runs: Sequence[RunRecord]) -> Element | None:
    """None if no run has the figure."""
    shown = [run for run in runs if run.history.figures.get(chart.figure)]
    if not any(run.history.latest.get(chart.against, 0) > 0 for run in shown):
        return None
    series = []
    for run in shown:
        points = run.history.figures[chart.figure]
        last = points[-1].mean if chart.figure == RATE else run.history.latest[chart.figure]
        series.append(Series(run.name, colour(run.index), last, points))
    return card(chart, series, [mark for run in shown for mark in _marks(chart, run)])


def _marks(chart: Chart, run: RunRecord) -> Iterator[Element]:
    def mark(at: float, text: str, tooltip: str) -> Element:
        return tag(
            f"span.mark.{colour(run.index)}", text, title=f"{run.name}: {tooltip}", data_at=at
        )

    for row in run.history.stage_ends * chart.shows_stages:
        tooltip = f"stage {row['stage']:g} from step {progress.whole(row['steps'])}"
        yield mark(row.get(chart.against, 0), f"{row['stage']:g}", tooltip)
    for warning in run.warnings:
        if warning.kind == chart.warning and warning.steps:
            yield mark(warning.steps, "▼", warning.message)


def time_chart(role: str, parts: Mapping[str, tuple[str, str]], run: RunRecord) -> Element | None:
    """How a role's time divides among its activities. None if the run did not log it."""
    if not (columns := _amounts(parts, run)):
        return None
    totals = {at: sum(column.values()) for at, column in columns.items()}
    series = []
    for figure, (name, classes) in parts.items():
        shares = {at: column[figure] / totals[at] for at, column in columns.items()}
        overall = sum(column[figure] for column in columns.values()) / sum(totals.values())
        points = [Point(at, 0, share, share, share) for at, share in shares.items()]
        series.append(Series(name, classes, overall, [points[0]._replace(steps=0), *points]))
    chart = Chart("", f"{run.name}: {role}", unit="share", includes=(0, 1), is_stacked=True)
    return card(chart, series)


def _amounts(parts: Mapping[str, object], run: RunRecord) -> dict[float, dict[str, float]]:
    """By activity, by the step at which each column ends."""
    amounts = defaultdict[float, dict[str, float]](dict)
    for figure in parts:
        for point in run.history.figures.get(figure, ()):
            if point.mean > 0:
                amounts[point.steps][figure] = point.mean
    steps = sorted(amounts)
    size = math.ceil(len(steps) / _MOST_COLUMNS) or 1
    groups = (steps[start : start + size] for start in range(0, len(steps), size))
    return {g[-1]: {f: sum(amounts[at].get(f, 0) for at in g) for f in parts} for g in groups}
