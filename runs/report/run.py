"""Reads run folders, finished or not."""

import json
import logging
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ...core.credentials import mask
from ...core.errors import ConfigError
from ..folder import (
    CONFIG,
    CONFIG_FORMAT,
    FORMAT,
    METRICS,
    SUMMARY,
    RunWarning,
    flatten,
    read_settings,
    read_warnings,
)
from .history import History, read_history

log = logging.getLogger(__name__)

_MOST_WARNINGS = 50
_RUNNING_FIGURES = ("steps", "seconds", "steps_per_second", "mean_return", "rating")


class Outcome(BaseModel):
    """The summary, or as much of one as the metrics give."""

    reason: str | None = None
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
    settings: dict[str, str]
    """By dotted key."""
    history: History
    outcome: Outcome
    warnings: Sequence[RunWarning]
    """The latest ones."""
    warning_count: int

    @property
    def environment(self) -> str:
        return self.settings.get("env.id", "unknown environment")


def read_runs(folders: Sequence[Path]) -> list[RunRecord]:
    try:
        distinct = {folder.resolve(): folder for folder in folders}
        named = zip(distinct.values(), _names(list(distinct)), strict=True)
        return [_read_run(folder, name, index) for index, (folder, name) in enumerate(named)]
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _names(folders: list[Path]) -> Iterator[str]:
    """The shortest end of each path that no other shares."""
    ends = [[Path(*f.parts[-n:]) for n in range(1, len(f.parts) + 1)] for f in folders]
    uses = Counter(end for own in ends for end in own)
    return (str(min(own, key=uses.__getitem__)) for own in ends)


def _read_run(folder: Path, name: str, index: int) -> RunRecord:
    if not (folder / CONFIG).is_file():
        why = f"it has no {CONFIG}" if folder.is_dir() else "there is no such folder"
        raise ConfigError(f"{folder} is not a run folder: {why}.")
    config = _checked(read_settings(folder), folder, CONFIG_FORMAT)
    history = read_history(folder / METRICS)
    numbered = deque(enumerate(read_warnings(folder), 1), _MOST_WARNINGS)
    return RunRecord(
        name=name,
        index=index,
        settings=dict(flatten(config)),
        history=history,
        outcome=_read_outcome(folder, history),
        warnings=[warning for _, warning in numbered],
        warning_count=numbered[-1][0] if numbered else 0,
    )


def _checked(values: Any, folder: Path, newest: int) -> dict[str, Any]:
    """Returns the values without their format."""
    found = values.pop("format", None) if isinstance(values, dict) else None
    if not isinstance(found, int):
        raise ConfigError(f"{folder} is not a run folder: its files name no format.")
    if found > newest:
        raise ConfigError(
            f"{folder} has format {found}, and this version reads up to {newest}. Upgrade Headrace."
        )
    return dict(values)


def _read_outcome(folder: Path, history: History) -> Outcome:
    so_far = {name: history.latest.get(name) for name in _RUNNING_FIGURES}
    try:
        summary = _checked(json.loads((folder / SUMMARY).read_bytes()), folder, FORMAT)
        outcome = Outcome.model_validate(so_far | mask(summary))
    except FileNotFoundError:
        return Outcome.model_validate(so_far)
    except ValueError:
        log.warning("Passing over the damaged %s.", folder / SUMMARY)
        return Outcome.model_validate(so_far)
    # A resumed run keeps its old summary until it ends again.
    is_stale = (outcome.steps or 0) < history.latest.get("steps", 0)
    return Outcome.model_validate(so_far) if is_stale else outcome
