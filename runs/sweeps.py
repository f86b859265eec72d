"""A sweep's folder, format 1: what it was asked, how each run went, and how settings compare."""

import contextlib
import functools
import json
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..core.credentials import hide, mask, reveal
from ..core.errors import ConfigError
from ..core.files import append_line
from ..core.settings import Raw, Settings
from .folder import EVALUATIONS, LOGGER_WARNING, read_scores, read_summary, read_warnings
from .progress import format_number

_RESAMPLES = 50_000
_ENDS = (2.5, 97.5)

SWEEP = "sweep.json"
_RUNS = "runs.jsonl"
_FEWEST_SEEDS = 3


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def iqm(scores: ArrayLike) -> NDArray[np.float64]:
    """Along the last axis. A quarter, rounded down, is cut from each end."""
    ordered = np.sort(np.asarray(scores, np.float64))
    cut = ordered.shape[-1] // 4
    return np.asarray(ordered[..., cut : ordered.shape[-1] - cut].mean(-1))


def estimate(scores: ArrayLike, resamples: int = _RESAMPLES) -> Estimate:
    resampled = _resample(scores, resamples, np.random.default_rng(0))
    return Estimate(float(iqm(scores)), *np.percentile(resampled, _ENDS).tolist())


def difference(scores: ArrayLike, others: ArrayLike) -> Estimate:
    random = np.random.default_rng(0)
    gaps = _resample(scores, _RESAMPLES, random) - _resample(others, _RESAMPLES, random)
    return Estimate(float(iqm(scores) - iqm(others)), *np.percentile(gaps, _ENDS).tolist())


def _resample(scores: ArrayLike, count: int, random: np.random.Generator) -> NDArray[np.float64]:
    values = np.asarray(scores, np.float64)
    return iqm(random.choice(values, (count, len(values))))


class SweepPlan(Settings):
    format: Literal[1] = 1
    settings: Raw
    seeds: int
    grid: dict[str, list[Any]]
    search: dict[str, str]
    trials: int


class SweepRun(Settings):
    name: str
    changes: Raw
    """By dotted key."""
    seed: int
    state: Literal["unfinished", "finished", "pruned", "failed"] = "unfinished"
    error: str = ""


def read_plan(folder: Path) -> SweepPlan | None:
    try:
        return SweepPlan.model_validate(reveal(json.loads((folder / SWEEP).read_bytes()), folder))
    except FileNotFoundError:
        return None
    except ValueError:
        raise ConfigError(f"{folder / SWEEP} is damaged, or needs a newer Headrace.") from None


def note_run(folder: Path, run: SweepRun) -> None:
    append_line(folder / _RUNS, json.dumps(hide(run.model_dump(mode="json"), folder)))


def read_sweep_runs(folder: Path) -> dict[str, SweepRun]:
    """The last word on each, in the order in which they began."""
    runs = {}
    with contextlib.suppress(FileNotFoundError), (folder / _RUNS).open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                run = SweepRun.model_validate(reveal(json.loads(line), folder))
                runs[run.name] = run
    return runs


def describe_changes(changes: Raw) -> str:
    texts = (f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in changes.items())
    return ", ".join(texts) or "as given"


def logger_failures(run_folder: Path) -> list[str]:
    """Returns the first and last line of each warning that one of the run's loggers failed."""
    warnings = (each for each in read_warnings(run_folder) if each.kind == LOGGER_WARNING)
    messages = (warning.message.strip().splitlines() for warning in warnings)
    return [" ".join(dict.fromkeys((lines[0], lines[-1]))) for lines in messages if lines]


def score_of(run_folder: Path) -> float | None:
    if evaluated := read_scores(run_folder / EVALUATIONS):
        return evaluated[max(evaluated)]
    if not (summary := read_summary(run_folder)):
        return None
    return summary.mean_return if summary.held_out_loss is None else -summary.held_out_loss


@dataclass
class Group:
    """The runs of one setting that finished with a score."""

    name: str
    runs: list[SweepRun]
    scores: list[float]
    steps: float
    seconds: float

    @functools.cached_property
    def score(self) -> Estimate:
        return estimate(self.scores)


def read_groups(folder: Path) -> list[Group]:
    """The best first."""
    members = defaultdict(list)
    for run in sorted(read_sweep_runs(folder).values(), key=lambda run: run.seed):
        summary = read_summary(folder / run.name)
        score = score_of(folder / run.name)
        if run.state == "finished" and summary and score is not None:
            members[describe_changes(run.changes)].append(
                (run, score, summary.steps, summary.seconds)
            )
    groups = []
    for rows in members.values():
        runs, scores, *costs = map(list, zip(*rows, strict=True))
        groups.append(
            Group(
                describe_changes(mask(runs[0].changes)),
                runs,
                scores,
                *map(statistics.median, costs),
            )
        )
    return sorted(groups, key=lambda group: -group.score.value)


def compare(better: Group, worse: Group) -> str:
    if min(len(better.runs), len(worse.runs)) < _FEWEST_SEEDS:
        return f"They cannot be told apart with fewer than {_FEWEST_SEEDS} seeds each."
    gap = difference(better.scores, worse.scores)
    amount = f"{format_number(gap.value)} ({format_number(gap.low)} to {format_number(gap.high)})"
    if gap.low > 0:
        return f"The first is better, by {amount}."
    return f"They cannot be told apart: the difference is {amount}."
