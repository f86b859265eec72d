"""Reads what the report shows of a run, finished or not, from the run's folder."""

import itertools
import json
import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import BaseModel

from ...core.credentials import mask
from ...core.errors import ConfigError
from ..folder import (
    CONFIG,
    CONFIG_FORMAT,
    FORMAT,
    METRICS,
    SUMMARY,
    Row,
    RunWarning,
    flatten,
    parse_rows,
    read_settings,
    read_warnings,
)
from ..migrations import upgrade_summary

log = logging.getLogger(__name__)

RATE = "steps_per_second"
"""This metric is recomputed from row to row, since the logged one is a mean over the whole run."""
_MAX_POINTS = 240
_MAX_WARNINGS = 50


class Point(NamedTuple):
    """One metric over several consecutive rows. Its extremes are kept, so no spike is lost."""

    steps: float
    seconds: float
    mean: float
    low: float
    high: float


@dataclass
class History:
    """A run's metrics.jsonl, downsampled to a few hundred points for each metric."""

    metrics: dict[str, list[Point]] = field(default_factory=dict)
    latest: Row = field(default_factory=dict)
    """The last value of each metric, as it was logged."""
    stage_changes: list[Row] = field(default_factory=list)
    """The last row of each curriculum stage, with `stage` set to the stage that followed."""


class RunSummary(BaseModel):
    """A run's summary. Until the run ends, it holds only what the latest metrics give."""

    reason: str | None = None
    outcome: str | None = None
    steps: float | None = None
    seconds: float | None = None
    steps_per_second: float | None = None
    mean_return: float | None = None
    rating: float | None = None
    limit: str | None = None
    diagnosis: str | None = None


@dataclass(frozen=True)
class RunRecord:
    name: str
    index: int
    """The run's position in the report, which decides its colour."""
    settings: dict[str, str]
    """The settings by dotted key, with secrets masked."""
    history: History
    summary: RunSummary
    latest_warnings: Sequence[RunWarning]
    warning_count: int

    @property
    def environment(self) -> str:
        return self.settings.get("env.id", "unknown environment")


def read_runs(folders: Sequence[Path]) -> list[RunRecord]:
    """Returns one record for each distinct folder."""
    try:
        distinct = {folder.resolve(): folder for folder in folders}
        named = zip(distinct.values(), _unique_names(list(distinct)), strict=True)
        return [_read_run(folder, name, index) for index, (folder, name) in enumerate(named)]
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _unique_names(folders: list[Path]) -> Iterator[str]:
    """Yields the shortest suffix of each path that no other path shares."""
    suffixes = [[Path(*f.parts[-n:]) for n in range(1, len(f.parts) + 1)] for f in folders]
    uses = Counter(suffix for own in suffixes for suffix in own)
    return (str(min(own, key=uses.__getitem__)) for own in suffixes)


def _read_run(folder: Path, name: str, index: int) -> RunRecord:
    if not (folder / CONFIG).is_file():
        why = f"it has no {CONFIG}" if folder.is_dir() else "there is no such folder"
        raise ConfigError(f"{folder} is not a run folder: {why}.")
    config = _check_format(read_settings(folder), folder, CONFIG_FORMAT)
    history = read_history(folder / METRICS)
    numbered = deque(enumerate(read_warnings(folder), 1), _MAX_WARNINGS)
    return RunRecord(
        name=name,
        index=index,
        settings=dict(flatten(config)),
        history=history,
        summary=_read_summary(folder, history),
        latest_warnings=[warning for _, warning in numbered],
        warning_count=numbered[-1][0] if numbered else 0,
    )


def _check_format(values: Any, folder: Path, newest: int) -> dict[str, Any]:
    """Returns `values` without the key `format`. Raises if that is missing or above `newest`."""
    found = values.pop("format", None) if isinstance(values, dict) else None
    if not isinstance(found, int):
        raise ConfigError(f"{folder} is not a run folder: its files name no format.")
    if found > newest:
        raise ConfigError(
            f"{folder} has format {found}, and this version reads up to {newest}. Upgrade Headrace."
        )
    return dict(values)


def _read_summary(folder: Path, history: History) -> RunSummary:
    names = ("steps", "seconds", "steps_per_second", "mean_return", "rating")
    so_far = RunSummary.model_validate({name: history.latest.get(name) for name in names})
    try:
        summary = _check_format(json.loads((folder / SUMMARY).read_bytes()), folder, FORMAT)
        stored = RunSummary.model_validate(so_far.model_dump() | mask(upgrade_summary(summary)))
    except FileNotFoundError:
        return so_far
    except ValueError:
        log.warning("Passing over the damaged %s.", folder / SUMMARY)
        return so_far
    # A resumed run keeps its old summary until it ends again.
    is_stale = (stored.steps or 0) < history.latest.get("steps", 0)
    return so_far if is_stale else stored


def read_history(path: Path) -> History:
    """Reads a metrics.jsonl of any length as a stream, so that it needs little memory."""
    history = History()
    if not path.exists():
        return history
    with path.open("rb") as file:
        count = sum(1 for _ in file)  # a running learner may append more, which are left out
        file.seek(0)
        rows = _track_rows(parse_rows(itertools.islice(file, count)), history)
        for first in rows:
            rest = itertools.islice(rows, (count - 1) // _MAX_POINTS)
            for name, point in _downsample(itertools.chain([first], rest)).items():
                history.metrics.setdefault(name, []).append(point)
    return history


def _track_rows(rows: Iterable[Row], history: History) -> Iterator[Row]:
    """Yields the rows with their rate recomputed, and records what downsampling would lose."""
    previous: Row = {}
    for row in rows:
        history.latest |= row
        if row.get("stage", 0) > previous.get("stage", math.inf):
            history.stage_changes.append(previous | {"stage": row["stage"]})
        row.pop(RATE, None)
        elapsed = row.get("seconds", -math.inf) - previous.get("seconds", math.inf)
        if elapsed > 0 and row["steps"] > previous["steps"]:
            row[RATE] = (row["steps"] - previous["steps"]) / elapsed
        # An evaluation is plotted at its checkpoint's step, not at the later row that logged it.
        if (checkpoint_steps := row.pop("eval/steps", None)) is not None:
            for name in [name for name in row if name.startswith("eval/")]:
                value = row.pop(name)
                point = Point(checkpoint_steps, row.get("seconds", 0), value, value, value)
                history.metrics.setdefault(name, []).append(point)
        yield row
        previous = row


def _downsample(rows: Iterable[Row]) -> dict[str, Point]:
    """Returns one point for each metric in the rows."""
    columns = defaultdict[str, list[float]](list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    steps, seconds = (fmean(columns.pop(name, [0])) for name in ("steps", "seconds"))
    points = {}
    for name, values in columns.items():
        # Rates need the harmonic mean: slow updates last longer, so a plain mean is too high.
        mean = 1 / fmean([1 / rate for rate in values]) if name == RATE else fmean(values)
        points[name] = Point(steps, seconds, mean, min(values), max(values))
    return points
