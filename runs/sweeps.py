"""A sweep's folder, format 1: what it was asked, how each run went, and how settings compare."""

import contextlib
import functools
import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..core.credentials import hide, mask, reveal
from ..core.errors import ConfigError
from ..core.files import append_line
from ..core.settings import Raw, Settings, group_of, merge
from .folder import (
    EVALUATIONS,
    LOGGER_WARNING,
    flatten,
    read_scores,
    read_settings,
    read_summary,
    read_warnings,
)
from .intervals import Estimate, difference, estimate
from .progress import format_number

SWEEP = "sweep.json"
_RUNS = "runs.jsonl"
_FEWEST_SEEDS = 3

METRIC_TITLES = {
    "eval/mean_return": "Mean return in evaluation",
    "held_out_loss": "Held-out loss",
    "mean_return": "Mean return in training",
}
"""A run is scored by the first of these metrics that its settings ask for."""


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
    """The changes are the swept settings, by dotted key."""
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
    """Returns the latest record of each run, in the order in which they began."""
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


class Score(NamedTuple):
    value: float
    stage: int
    metric: str
    task: dict[str, str]
    """The task is all that the score was earned under, as settings by dotted key."""


def read_score(run_folder: Path) -> Score | None:
    """Returns a run's score. One that should have been evaluated has no other."""
    if not (summary := read_summary(run_folder)):
        return None
    settings: Raw = {}
    with contextlib.suppress(OSError, ConfigError):
        settings = read_settings(run_folder)
    evaluation = group_of(settings, "eval")
    env = {key: group_of(settings, "env").get(key) or {} for key in ("id", "args", "wrappers")}
    for stage in settings.get("curriculum", [])[: summary.stage]:
        env["args"] = env["args"] | stage["args"]
    task = {"env": env, "dataset": group_of(settings, "dataset").get("path")}
    rows = read_scores(run_folder / EVALUATIONS).items()
    if evaluation.get("every_steps", bool(rows)):
        last = [score for (_, _, updates), score in rows if updates == summary.updates]
        metric, value = "eval/mean_return", last[-1] if last else None
        env["args"] = merge(env["args"], group_of(evaluation, "env_args"))
        task["eval"] = {key: evaluation.get(key) for key in ("sample", "held_out", "max_steps")}
    elif summary.held_out_loss is not None:
        metric, value = "held_out_loss", -summary.held_out_loss
    else:
        metric, value = "mean_return", summary.mean_return
    return None if value is None else Score(value, summary.stage, metric, dict(flatten(task)))


def score_of(run_folder: Path) -> float | None:
    score = read_score(run_folder)
    return score.value if score else None


@dataclass
class Group:
    """A group is the runs of one setting that finished with a score."""

    name: str
    runs: list[SweepRun]
    scores: list[float]
    steps: float
    seconds: float
    unscored: int = 0
    """This many more runs failed, had no score, or ended in an earlier stage than other runs."""
    metric: str = "mean_return"
    task: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def score(self) -> Estimate:
        return estimate(self.scores)

    @property
    def seeds(self) -> str:
        """Returns the number of seeds in words, such as "3" or "2 of 3"."""
        count = len(self.scores)
        return f"{count} of {count + self.unscored}" if self.unscored else str(count)


def read_groups(folder: Path) -> list[Group]:
    """Returns the settings that have a score, the best first.

    The seeds that survive flatter a setting, so one that lost any comes after those that lost none.
    """
    runs = sorted(read_sweep_runs(folder).values(), key=lambda run: run.seed)
    ended = [run for run in runs if run.state in ("finished", "failed")]
    scores = {run.name: read_score(folder / run.name) for run in ended if run.state == "finished"}
    last_stage = max((score.stage for score in scores.values() if score), default=0)
    members = defaultdict(list)
    for run in ended:
        members[describe_changes(run.changes)].append(run)
    groups = []
    for own in members.values():
        scored = [(r, s) for r in own if (s := scores.get(r.name)) and s.stage == last_stage]
        if summaries := [each for run, _ in scored if (each := read_summary(folder / run.name))]:
            groups.append(
                Group(
                    name=describe_changes(mask(own[0].changes)),
                    runs=[run for run, _ in scored],
                    scores=[score.value for _, score in scored],
                    steps=statistics.median(summary.steps for summary in summaries),
                    seconds=statistics.median(summary.seconds for summary in summaries),
                    unscored=len(own) - len(scored),
                    metric=scored[0][1].metric,
                    task=scored[0][1].task,
                )
            )
    return sorted(groups, key=lambda group: (bool(group.unscored), -group.score.value))


def compare(first: Group, second: Group, groups: Sequence[Group] = ()) -> str:
    """Says whether the first setting beats the second. `groups` are all that the sweep tried."""
    if first.metric != second.metric:
        return "They cannot be compared, since only one was scored by evaluation."
    keys = sorted(first.task.keys() | second.task.keys())
    if differing := [key for key in keys if first.task.get(key) != second.task.get(key)]:
        return f"They cannot be compared, since they were scored with different {differing[-1]}."
    if first.unscored or second.unscored:
        return "They cannot be compared, since some of their seeds have no score."
    if min(len(first.scores), len(second.scores)) < _FEWEST_SEEDS:
        return f"They cannot be told apart with fewer than {_FEWEST_SEEDS} seeds each."
    alike = [
        g for g in groups or (first, second) if (g.metric, g.task) == (first.metric, first.task)
    ]
    gap = difference(first.scores, second.scores, [group.scores for group in alike])
    amount = f"{format_number(gap.value)} ({format_number(gap.low)} to {format_number(gap.high)})"
    if gap.low > 0:
        return f"The first is better, by {amount}."
    return f"They cannot be told apart: the difference is {amount}."


def describe_ranking(folder: Path, most: int) -> list[str]:
    """Returns lines with the scores of the best settings, and the verdict on the best two."""
    groups = read_groups(folder)
    lines = []
    for group in groups[:most]:
        value, low, high = map(format_number, group.score)
        interval = f" ({low} to {high})" if len(group.scores) > 1 else ""
        seeds = f" over {group.seeds} seeds" if group.seeds != "1" else ""
        lines.append(f"{group.name}: {value}{interval}{seeds}")
    if len(groups) > 1:
        lines.append(f"The best two: {compare(groups[0], groups[1], groups)}")
    ranked = {run.name for group in groups for run in group.runs}
    runs = read_sweep_runs(folder).values()
    if left_out := [r for r in runs if r.state in ("finished", "failed") and r.name not in ranked]:
        names = "; ".join(run.name for run in left_out[:most])
        lines.append(f"Runs that failed, have no score or ended in an earlier stage: {names}.")
    return lines
