"""Shows runs and sweeps in a notebook, as HTML with no script, so any viewer can display it."""

import contextlib
import dataclasses
import functools
import importlib.resources
import math
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from ..core.errors import HeadraceError
from ..runs.progress import duration, format_integer, format_number, format_short, or_dash
from ..runs.report.charts import COLOURS, Chart, chart_sections, sweep_chart
from ..runs.report.records import RunRecord, read_runs
from ..runs.sweeps import read_groups

_REFRESH_SECONDS = 1.0
_MAX_DRAWING_SHARE = 0.05
"""A long run's metrics take a while to read, so it is drawn less often."""
_CURVES = ("Returns", "Evaluation", "Losses and entropy")
"""The first of these sections of the report that has a chart gives a run's curve."""
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 590, 10, 190


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))


class LiveView:
    """This view draws a run while it trains, in one output of a notebook. Elsewhere it is idle."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        """The run's folder is set once training has begun."""
        self._output: Any = None
        self._due_at = 0.0

    def refresh(self) -> None:
        if (started := time.monotonic()) >= self._due_at:
            self._draw(is_live=True)
            seconds = time.monotonic() - started
            self._due_at = started + max(_REFRESH_SECONDS, seconds / _MAX_DRAWING_SHARE)

    def close(self) -> None:
        self._draw(is_live=False)

    def _draw(self, is_live: bool) -> None:
        if not (self.folder and is_in_notebook()):
            return
        from IPython.display import display

        with contextlib.suppress(HeadraceError, OSError):  # a picture must not stop the run
            data = {"text/html": run_html(self.folder, is_live), "text/plain": str(self.folder)}
            if self._output:
                self._output.update(data, raw=True)
            else:
                self._output = display(data, raw=True, display_id=True)  # type: ignore[no-untyped-call]


def run_html(folder: Path, is_live: bool = False) -> str:
    (run,) = read_runs([folder])
    sections = chart_sections([run])
    charts = (chart for name in _CURVES for grid in sections.get(name, ()) for chart in grid.charts)
    chart = next(charts, None)
    plot = chart and _Plot.of(chart)
    return str(_template().module.run(run, plot, is_live, _share_done(run)))  # type: ignore[attr-defined]


def _share_done(run: RunRecord) -> float | None:
    limits = {unit: run.settings.get(unit, "") for unit in ("steps", "updates")}
    latest = run.history.latest
    shares = (latest.get(unit, 0) / int(text) for unit, text in limits.items() if text.isdigit())
    return max(shares, default=None)


def sweep_html(folder: Path, verdict: str) -> str:
    groups = read_groups(folder)
    chart = sweep_chart(folder, groups[:COLOURS])
    plot = chart and _Plot.of(dataclasses.replace(chart, note="interquartile mean over seeds"))
    return str(_template().module.sweep(groups, plot, verdict))  # type: ignore[attr-defined]


class _Plot(NamedTuple):
    """A plot is a chart in the coordinates of the template's SVG."""

    chart: Chart
    lines: list[str]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]

    @classmethod
    def of(cls, chart: Chart) -> "_Plot":
        points = [point for series in chart.series for point in series.points]
        xs = _ticks(0, max(point.steps for point in points))
        ys = _ticks(min(point.mean for point in points), max(point.mean for point in points))

        def x(steps: float) -> float:
            return round(_LEFT + (_RIGHT - _LEFT) * (steps - xs[0]) / (xs[-1] - xs[0]), 1)

        def y(value: float) -> float:
            return round(_BOTTOM + (_TOP - _BOTTOM) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

        return cls(
            chart,
            [" ".join(f"{x(p.steps)},{y(p.mean)}" for p in each.points) for each in chart.series],
            [(x(tick), format_short(tick)) for tick in xs],
            [(y(tick), format_short(tick)) for tick in ys],
        )


def _ticks(low: float, high: float) -> list[float]:
    """Returns a few round numbers, evenly spaced, that enclose the range."""
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-12):
        high = low + (abs(low) or 1)
    rough = (high - low) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


@functools.cache
def _template() -> jinja2.Template:
    """Returns the template. It escapes every value, so that a user's text stays text."""
    jinja = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    jinja.globals.update(LEFT=_LEFT, RIGHT=_RIGHT, BOTTOM=_BOTTOM)
    for label in (duration, format_integer, format_number):
        jinja.filters[label.__name__] = functools.partial(or_dash, label)
    text = importlib.resources.files(__package__).joinpath("notebook.html").read_text("utf-8")
    return jinja.from_string(text)
