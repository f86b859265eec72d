"""Thins metrics.jsonl, however long, to a few hundred points for each figure."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ..folder import Row, parse_rows

RATE = "steps_per_second"
"""From the row before. It replaces the logged figure, which is a mean over the whole run."""
_MOST_POINTS = 240


class Point(NamedTuple):
    """Stands for neighbouring rows. Their extremes are kept, so that no spike is lost."""

    steps: float
    seconds: float
    mean: float
    low: float
    high: float


@dataclass
class History:
    figures: dict[str, list[Point]] = field(default_factory=dict)
    latest: Row = field(default_factory=dict)
    """The last value that each figure had, as it was logged."""
    stage_ends: list[Row] = field(default_factory=list)
    """The last row before each change, with the `stage` that followed."""


def read_history(path: Path) -> History:
    history = History()
    if not path.exists():
        return history
    with path.open("rb") as file:
        count = sum(1 for _ in file)
        file.seek(0)
        rows = _follow(
            parse_rows(itertools.islice(file, count)), history
        )  # the file may be growing
        for first in rows:
            rest = itertools.islice(rows, (count - 1) // _MOST_POINTS)
            for name, point in _condense(itertools.chain([first], rest)).items():
                history.figures.setdefault(name, []).append(point)
    return history


def _follow(rows: Iterable[Row], history: History) -> Iterator[Row]:
    """Works out rates and stage ends, which need the row before and so precede thinning."""
    before: Row = {}
    for row in rows:
        history.latest |= row
        if row.get("stage", 0) > before.get("stage", math.inf):
            history.stage_ends.append(before | {"stage": row["stage"]})
        row.pop(RATE, None)
        elapsed = row.get("seconds", -math.inf) - before.get("seconds", math.inf)
        if elapsed > 0 and row["steps"] > before["steps"]:
            row[RATE] = (row["steps"] - before["steps"]) / elapsed
        if (evaluated := row.pop("eval/steps", None)) is not None:
            _note_evaluation(row, evaluated, history)
        yield row
        before = row


def _note_evaluation(row: Row, steps: float, history: History) -> None:
    """A result is drawn at the checkpoint that it is of, and not at the row that brought it."""
    for name in [name for name in row if name.startswith("eval/")]:
        value = row.pop(name)
        point = Point(steps, row.get("seconds", 0), value, value, value)
        history.figures.setdefault(name, []).append(point)


def _condense(rows: Iterable[Row]) -> dict[str, Point]:
    columns = defaultdict[str, list[float]](list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    steps, seconds = (fmean(columns.pop(name, [0])) for name in ("steps", "seconds"))
    return {
        name: Point(steps, seconds, _mean(name, values), min(values), max(values))
        for name, values in columns.items()
    }


def _mean(name: str, values: list[float]) -> float:
    """Slow updates last longer, so a plain mean of rates would flatter the run."""
    return 1 / fmean([1 / rate for rate in values]) if name == RATE else fmean(values)
