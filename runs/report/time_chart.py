"""How a role's time divides among its activities, over the course of one run."""

import math
from collections import defaultdict
from collections.abc import Mapping
from xml.etree.ElementTree import Element

from .axes import Axis, steps_axis
from .drawing import card, legend_entry, outline, plot
from .labels import percent
from .markup import tag
from .run import RunRecord

_MOST_COLUMNS = 48
_SHARES = Axis(0, 1, {share: percent(share) for share in (0, 0.5, 1)})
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


def time_chart(
    role: str, activities: Mapping[str, tuple[str, str]], run: RunRecord
) -> Element | None:
    """None if the run did not log it."""
    columns = _columns(activities, run)
    if not columns:
        return None
    x = steps_axis(run.history.latest["steps"])
    y = _SHARES
    borders = [0, *list(columns)[:-1], x.high]
    totals = [sum(column.values()) for column in columns.values()]
    tops = [0.0] * len(columns)
    shapes = []
    legend = []
    for figure, (name, classes) in activities.items():
        amounts = [column[figure] for column in columns.values()]
        tops = [top + a / total for top, a, total in zip(tops, amounts, totals, strict=True)]
        stairs = [(at, top) for n, top in enumerate(tops) for at in borders[n : n + 2]]
        points = outline(x, y, [(0, 0), *stairs, (x.high, 0)])
        shapes.append(tag(f"polygon.share.{classes}", tag("title", name), points=points))
        legend.append(legend_entry(name, classes, percent(sum(amounts) / sum(totals))))
    title = f"{run.name}: {role}"
    return card(title, "", plot(title, x, y, reversed(shapes)), legend)


def _columns(activities: Mapping[str, object], run: RunRecord) -> dict[float, dict[str, float]]:
    """Amounts by activity, by the step at which each column ends."""
    amounts = defaultdict[float, dict[str, float]](dict)
    for figure in activities:
        for point in run.history.figures.get(figure, ()):
            if point.mean > 0:
                amounts[point.steps][figure] = point.mean
    steps = sorted(amounts)
    columns = {}
    size = math.ceil(len(steps) / _MOST_COLUMNS) or 1
    for group in (steps[start : start + size] for start in range(0, len(steps), size)):
        columns[group[-1]] = {f: sum(amounts[at].get(f, 0) for at in group) for f in activities}
    return columns
