"""Which figure is drawn where."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from xml.etree.ElementTree import Element

from ...agents.fields import POOL_SCORE
from ..folder import METRICS
from ..progress import LENGTH, POLICY_RETURN, RECENT_EPISODES
from .charts import ACTORS, LEARNER, Chart, line_chart, time_chart
from .history import RATE
from .markup import tag
from .run import RunRecord

_MOST_CHARTS = 36  # in a section whose figures the user names
_RETURN = Chart(
    "mean_return", "", f"mean of the last {RECENT_EPISODES} episodes", shows_stages=True
)
_RATING = Chart("rating", "", "Elo rating against the run's own pool", shows_stages=True)
_THROUGHPUT = (
    Chart(RATE, "Steps a second", "from update to update", includes=(0,), warning="cores"),
    Chart("actors", "Actors", includes=(0, 5), warning="silent_actors"),
    Chart("memory_bytes", "Memory of rank 0", unit="bytes", includes=(0,), warning="memory"),
    Chart("gpu_utilization", "GPU utilisation", unit="share", includes=(0, 1)),
)
_QUEUE = (
    Chart("queue_fill", "Queue fill", "of its tightest bound", unit="share", includes=(0, 1)),
    Chart("dropped", "Drops", "trajectories since replay started", includes=(0, 5)),
    Chart("policy_lag", "Policy lag", "in updates", includes=(0,), warning="lag"),
)
_FAULTS = (
    Chart("non_finite_trajectories", "Non-finite trajectories", "dropped so far", includes=(0, 5)),
    Chart("foreign_trajectories", "Foreign trajectories", "dropped so far", includes=(0, 5)),
    Chart("skipped_steps", "Skipped optimiser steps", "so far", includes=(0, 5)),
    Chart("starved_ranks", "Starved ranks", includes=(0, 5)),
)
_PLACED = {chart.figure for chart in (_RETURN, _RATING, *_THROUGHPUT, *_QUEUE, *_FAULTS)}
_PLACED |= {*LEARNER, *ACTORS, "updates", "episodes", "stage"}


def chart_sections(runs: Sequence[RunRecord]) -> dict[str, list[Element]]:
    """By heading."""
    names = dict.fromkeys(n for run in runs for n in run.history.figures if n not in _PLACED)
    own = [n for n in names if n in (LENGTH, POOL_SCORE) or n.startswith(("info/", "eval/"))]
    by_policy = [name for name in names if name.startswith(POLICY_RETURN)]
    names = dict.fromkeys(name for name in names if name not in (*own, *by_policy))
    entropies = [name for name in names if name.partition("/")[0] == "entropy"]
    losses = [name for name in names if "loss" in name and name not in entropies]
    others = [name for name in names if name not in losses and name not in entropies]
    roles = {"learner": LEARNER, "actors": ACTORS}
    splits = (time_chart(role, parts, run) for run in runs for role, parts in roles.items())
    return {
        "Returns": _returns(runs) + _draw(_as_logged(by_policy), runs),
        "Evaluation": _draw(_as_logged([n for n in own if n.startswith("eval/")]), runs),
        "Episodes": _draw_unless_constant(_as_logged([n for n in own if n[:5] != "eval/"]), runs),
        "Time split": _grid("div.charts.pairs.low", splits),
        "Throughput": _draw(_THROUGHPUT, runs),
        "Queue, drops and lag": _draw(_QUEUE, runs) + _draw_unless_constant(_FAULTS, runs),
        "Losses and entropy": _draw(_as_logged(losses + entropies), runs),
        "Other figures": _draw_unless_constant(_as_logged(others), runs),
    }


def _as_logged(names: list[str]) -> list[Chart]:
    return [Chart(name, name, warning=name) for name in names]


def _grid(kind: str, charts: Iterable[Element | None]) -> list[Element]:
    grid = tag(kind, *charts)
    return [grid] if len(grid) else []


def _returns(runs: Sequence[RunRecord]) -> list[Element]:
    """The charts of returns, or in self-play of ratings, for each environment apart."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.environment, "rating" in run.history.figures].append(run)
    charts = (
        line_chart(
            replace(_RATING if is_rated else _RETURN, title=f"{name}, by {title}", against=against),
            group,
        )
        for (name, is_rated), group in groups.items()
        for against, title in (("steps", "steps"), ("seconds", "time"))
    )
    content = _grid("div.charts.pairs.tall", charts)
    if content and any(run.history.stage_ends for run in runs):
        content.append(tag("p.note", "A dashed line is the start of the stage with that number."))
    return content


def _draw(charts: Sequence[Chart], runs: Sequence[RunRecord]) -> list[Element]:
    content = _grid("div.charts", (line_chart(chart, runs) for chart in charts[:_MOST_CHARTS]))
    if len(charts) > _MOST_CHARTS:
        content.append(tag("p.note", f"More figures than fit here are in {METRICS}."))
    return content


def _draw_unless_constant(charts: Sequence[Chart], runs: Sequence[RunRecord]) -> list[Element]:
    """A figure with one value throughout needs a few words, not a chart."""
    varying = []
    constants = []
    for chart in charts:
        points = [point for run in runs for point in run.history.figures.get(chart.figure, ())]
        values = {value for point in points for value in (point.low, point.high)}
        if len(values) > 1:
            varying.append(chart)
        elif values:
            constants.append(tag("li", chart.title, tag("b", chart.show(*values))))
    listed = [tag("ul.constants", tag("li.note", "Throughout:"), *constants)] if constants else []
    return _draw(varying, runs) + listed
