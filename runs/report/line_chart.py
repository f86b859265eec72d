"""One figure over the course of each run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from xml.etree.ElementTree import Element

from . import labels
from .axes import Axis, log_axis, steps_axis, time_axis, value_axis
from .drawing import across, card, legend_entry, outline, plot
from .history import RATE, Point
from .labels import Label
from .markup import colour, tag
from .run import RunRecord

_READINGS = 24


@dataclass(frozen=True)
class Chart:
    figure: str
    title: str
    note: str = ""
    label: Label | None = None
    includes: tuple[float, ...] = ()
    """Values that the axis reaches whatever the data."""
    warning: str = ""
    """The kind that is marked."""
    against: str = "steps"
    shows_stages: bool = False

    def show(self, value: float) -> str:
        return (self.label or labels.figure)(value)


def line_chart(chart: Chart, runs: Sequence[RunRecord]) -> Element | None:
    """None if no run has the figure."""
    lines = [(run, points) for run in runs if (points := run.history.figures.get(chart.figure))]
    end = max((run.history.latest.get(chart.against, 0) for run, _ in lines), default=0)
    if end <= 0:
        return None
    x = steps_axis(end) if chart.against == "steps" else time_axis(end)
    y = _choose_axis(chart, [point for _, points in lines for point in points])
    shapes = [_line(chart, run, points, x, y) for run, points in lines]
    overlays = [*_readings(chart, lines, x), *(m for r, _ in lines for m in _marks(chart, r, x))]
    legend = [
        legend_entry(run.name, colour(run.index), chart.show(_last(chart, run, points)))
        for run, points in lines
    ]
    note = ", ".join(filter(None, (chart.note, "log scale" * y.is_log)))
    return card(chart.title, note, plot(chart.title, x, y, shapes, overlays), legend)


def _last(chart: Chart, run: RunRecord, points: list[Point]) -> float:
    return points[-1].mean if chart.figure == RATE else run.history.latest[chart.figure]


def _choose_axis(chart: Chart, points: list[Point]) -> Axis:
    low = min([*chart.includes, *(point.low for point in points)])
    high = max([*chart.includes, *(point.high for point in points)])
    # On a linear axis, a spike or a large start would flatten all the rest.
    if low > 1e-100 and high > 30 * median(point.mean for point in points):
        return log_axis(low, high)
    return value_axis(low, high, chart.label)


def _line(chart: Chart, run: RunRecord, points: list[Point], x: Axis, y: Axis) -> Element:
    placed = [(getattr(point, chart.against), point) for point in points]
    means = [(at, point.mean) for at, point in placed]
    edge = [(at, p.high) for at, p in placed] + [(at, p.low) for at, p in reversed(placed)]
    has_range = any(point.low < point.high for point in points)
    return tag(
        f"g.{colour(run.index)}",
        tag("polygon.range", points=outline(x, y, edge)) if has_range else None,
        tag("polyline.mean", points=outline(x, y, means)),
        tag(
            "polyline.end", points=outline(x, y, means[-1:] * 2)
        ),  # unlike a circle, it stays round
    )


def _readings(
    chart: Chart, lines: list[tuple[RunRecord, list[Point]]], x: Axis
) -> Iterator[Element]:
    """Strips whose tooltips give the values under them, with no script."""
    width = x.high / _READINGS
    for start in (n * width for n in range(_READINGS)):
        texts = []
        for run, points in lines:
            if near := [p for p in points if start < getattr(p, chart.against) <= start + width]:
                extremes = min(p.low for p in near), max(p.high for p in near)
                texts.append(f"{run.name}: {' to '.join(dict.fromkeys(map(chart.show, extremes)))}")
        if texts:
            place = f"Near {labels.short(start + width / 2, 3)} {chart.against}"
            tooltip = tag("title", "\n".join((place, *texts)))
            yield tag("rect", tooltip, x=across(x, start), width=across(x, width), height="100%")


def _marks(chart: Chart, run: RunRecord, x: Axis) -> Iterator[Element]:
    def mark(kind: str, at: float, text: str, tooltip: str) -> Element:
        left = across(x, at)
        return tag(
            f"g.mark.{kind}.{colour(run.index)}",
            tag("title", f"{run.name}: {tooltip}"),
            tag("line", x1=left, x2=left, y2="100%"),
            tag("text", text, x=left, y=-4),
        )

    for row in run.history.stage_ends * chart.shows_stages:
        tooltip = f"stage {row['stage']:g} from step {labels.whole(row['steps'])}"
        yield mark("stage", row.get(chart.against, 0), f"{row['stage']:g}", tooltip)
    for warning in run.warnings:
        if warning.kind == chart.warning and warning.steps and warning.steps <= x.high:
            yield mark("warning", warning.steps, "▼", warning.message)
