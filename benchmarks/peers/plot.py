"""The results as one picture: a bar for each median, and a dot for each run."""

import math

from matplotlib.figure import Figure
from results import by_system, figure
from systems import SYSTEMS
from works import WORKS

_PANELS = (
    ("nature", "steps_per_second", "steps trained a second (more is better)"),
    ("impala", "steps_per_second", "steps trained a second (more is better)"),
    ("nature", "peak_pss_mib", "peak PSS of all processes, MiB"),
    ("nature", "first_update_seconds", "seconds from launch to the first update"),
    ("cartpole", "seconds", "seconds from launch to a mean return of {goal:g}"),
    ("level", "seconds", "seconds from launch to a mean return of {goal:g}"),
)
_COLOURS, _PEER_COLOUR = {"headrace": "#3b8ed0", "bare": "#c4def2"}, "#b5b5b5"


def draw(rows, path):
    panels = [panel for panel in _PANELS if by_system(rows, panel[0])]
    lines = math.ceil(len(panels) / 2)
    picture = Figure(figsize=(11, 2.7 * lines), layout="constrained")
    for index, (name, key, unit) in enumerate(panels, start=1):
        axes = picture.add_subplot(lines, 2, index)
        axes.set_title(WORKS[name].title, loc="left", fontweight="bold")
        axes.set_xlabel(unit.format(goal=WORKS[name].goal))
        _draw_bars(axes, by_system(rows, name), key)
    note = "Bars are medians and dots are runs."
    if not all(row.get("reached", True) for row in rows):
        note += " An arrowhead is a run that was stopped before it reached the goal."
    picture.supxlabel(note, fontsize="small")
    picture.savefig(path, dpi=110)


def _draw_bars(axes, groups, key):
    for place, (name, runs) in enumerate(groups.items()):
        median, _, high, is_lower_bound = figure(runs, key)
        axes.barh(place, median, color=_COLOURS.get(SYSTEMS[name].program, _PEER_COLOUR))
        for run in runs:
            axes.plot(run[key], place, "k." if run.get("reached", True) else "k>", markersize=5)
        text = "> " * is_lower_bound + (f"{median:,.0f}" if median >= 100 else f"{median:.1f}")
        axes.annotate(text, (high, place), (7, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(groups)), [SYSTEMS[name].label for name in groups])
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
