"""The results file, one JSON line for each run, and medians that allow for runs cut short."""

import json
import math
import statistics
from typing import NamedTuple

from systems import SYSTEMS


class Figure(NamedTuple):
    """A median over runs, with their extremes."""

    median: float
    low: float
    high: float
    is_lower_bound: bool = False
    """The true median is greater, by an unknown amount."""


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append(path, row):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")


def by_system(rows, work):
    mine = [row for row in rows if row["work"] == work]
    groups = {system: [row for row in mine if row["system"] == system] for system in SYSTEMS}
    return {system: runs for system, runs in groups.items() if runs}


def figure(runs, key):
    """A run that did not reach its goal would have needed anything from its time to for ever."""
    values = [run[key] for run in runs]
    at_most = [run[key] if run.get("reached", True) else math.inf for run in runs]
    median = statistics.median(values)
    return Figure(median, min(values), max(values), statistics.median(at_most) > median)


def figures(rows, work, key):
    return {system: figure(runs, key) for system, runs in by_system(rows, work).items()}
