"""Names the files of a run folder, and reads and writes all of them except the checkpoints."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import psutil
from pydantic import AfterValidator, BaseModel, TypeAdapter, ValidationError
from pydantic_core import from_json

from ..core.credentials import mask
from ..core.files import (
    adding_path_to_errors,
    append_line,
    atomic_path,
    flush_to_disk,
    write_atomically,
)
from ..core.settings import parse_yaml
from .migrations import upgrade_summary
from .progress import Counters, Summary

FORMAT = 1
CONFIG = "config.yaml"
CONFIG_FORMAT = 2
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
CHECKPOINTS = "checkpoints"
REPLACED = "replaced"
"""This folder holds a whole checkpoint while another with the same steps takes its place."""
STATE = "state.json"
SUMS = "SHA256SUMS"
TENSOR_FILES = ("policy", "algorithm", "optimizer")
CHECKPOINT_FILES = (*(f"{name}.safetensors" for name in TENSOR_FILES), STATE, SUMS)
"""The files are written in this order, so a checkpoint is whole once the last one exists."""
WARNINGS = "warnings.jsonl"
SNAPSHOTS = "snapshots"
EVALUATIONS = "evaluations.jsonl"
OWN_RETURNS = "own-returns.jsonl"
VIDEOS = "videos"
LIVE = "live.json"
LOGGER_WARNING = "logger"
"""A warning of this kind says that a logger or a hook failed."""
EVENTS = "events.out.tfevents."

_RUN_FILE = re.compile(
    r"config\.yaml|summary\.json|live\.json|(mlflow|wandb)-run-id|events\.out\.tfevents\.[^/]*"
    r"|(metrics|warnings|evaluations|own-returns)(-undone)?\.jsonl"
    r"|snapshots/(\d{10}\.snapshot|lock)|videos/\d{12}\.mp4"
    rf"|checkpoints/(\d{{12}}|{REPLACED})/({'|'.join(map(re.escape, CHECKPOINT_FILES))})"
)
_MAX_LINE_BYTES = 1 << 20
_MAX_MAGNITUDE = 1e100  # leaves out NaN and infinity, and lets no sum overflow

Row = dict[str, float]

OWN_EPISODES = 32
"""A set of weights is scored on this many training episodes."""


class RunWarning(BaseModel):
    steps: float | None = None
    seconds: float | None = None
    kind: str | None = None
    message: Annotated[str, AfterValidator(mask)]


def is_run_file(name: str) -> bool:
    """Returns whether a run writes this path of its folder. No other file is ever deleted."""
    return bool(_RUN_FILE.fullmatch(name))


def run_files_in(folder: Path) -> list[str]:
    """Returns the files in `folder` that have the names of a run's files, whoever wrote them."""
    patterns = ("*", f"{SNAPSHOTS}/*", f"{VIDEOS}/*", f"{CHECKPOINTS}/*/*")
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return sorted(filter(is_run_file, (path.relative_to(folder).as_posix() for path in paths)))


def remove_run_files(folder: Path) -> None:
    """Removes a run that has no checkpoint, and its folders if nothing else is in them."""
    for name in sorted(run_files_in(folder), key=lambda name: name in (METRICS, CONFIG)):
        (folder / name).unlink()
    for path in (folder / SNAPSHOTS, folder / VIDEOS, folder / CHECKPOINTS, folder):
        with contextlib.suppress(OSError):
            path.rmdir()


def checkpoints_by_steps(folder: Path) -> dict[int, Path]:
    """Returns the checkpoints' folders, oldest first."""
    paths = (folder / CHECKPOINTS).glob("[0-9]" * 12)
    found = {int(path.name): path for path in paths if path.is_dir()}
    if (steps := steps_of_replaced(folder)) is not None:
        found.setdefault(steps, folder / CHECKPOINTS / REPLACED)
    return dict(sorted(found.items()))


def checkpoints_in(folder: Path) -> list[Path]:
    return list(checkpoints_by_steps(folder).values())


def steps_of_replaced(folder: Path) -> int | None:
    """Returns the steps of the checkpoint whose replacement was cut short, if there is one."""
    try:
        state = json.loads((folder / CHECKPOINTS / REPLACED / STATE).read_bytes())
        return int(state["counters"]["steps"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def has_trained(folder: Path) -> bool:
    metrics = folder / METRICS
    return bool(checkpoints_in(folder)) or (metrics.exists() and metrics.stat().st_size > 0)


def set_aside_undone(folder: Path, steps: int, updates: int) -> None:
    """Moves the lines of updates that a resume undoes, and malformed lines, to `*-undone` files."""
    for path in (folder / name for name in (METRICS, WARNINGS, EVALUATIONS, OWN_RETURNS)):
        if all(_is_kept(line, steps, updates) and line.endswith(b"\n") for line in _lines(path)):
            continue
        aside = path.with_stem(f"{path.stem}-undone")
        with atomic_path(path) as partial, adding_path_to_errors(aside):
            with partial.open("wb") as kept, aside.open("ab") as undone:
                for line in _lines(path):
                    file = kept if _is_kept(line, steps, updates) else undone
                    file.write(line if line.endswith(b"\n") else line + b"\n")
            flush_to_disk(aside)


def _lines(path: Path) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        yield from iter(lambda: file.readline(_MAX_LINE_BYTES), b"")


def _is_kept(line: bytes, steps: int, updates: int) -> bool:
    """Checks both counts, since an off-policy update may bring no new steps."""
    try:
        row = json.loads(line)
        return bool(row["steps"] <= steps and row.get("updates", 0) <= updates)
    except (ValueError, TypeError, KeyError, RecursionError):
        return False


def read_rows(path: Path) -> Iterator[Row]:
    return parse_rows(_lines(path))


def parse_rows(lines: Iterable[bytes]) -> Iterator[Row]:
    """Yields each row's finite numbers. It skips other lines, such as one still being written."""
    for line in lines:
        with contextlib.suppress(ValueError, AttributeError):
            row = {
                name: value
                for name, value in from_json(line).items()
                if type(value) in (float, int) and abs(value) < _MAX_MAGNITUDE
            }
            if "steps" in row:
                yield row


def append_warning(folder: Path, steps: int, seconds: float, kind: str, message: str) -> None:
    row = {"steps": steps, "seconds": seconds, "kind": kind, "message": mask(message)}
    append_line(folder / WARNINGS, json.dumps(row))


def read_warnings(folder: Path) -> Iterator[RunWarning]:
    for line in _lines(folder / WARNINGS):
        with contextlib.suppress(ValidationError):  # it may still be being written
            yield RunWarning.model_validate_json(line)


def read_summary(folder: Path) -> Summary | None:
    try:
        return TypeAdapter(Summary).validate_python(
            upgrade_summary(json.loads((folder / SUMMARY).read_bytes()))
        )
    except (OSError, ValueError, AttributeError):
        return None


def write_summary(folder: Path, summary: Summary) -> None:
    values = {"format": FORMAT, **dataclasses.asdict(summary)}
    write_atomically(folder / SUMMARY, json.dumps(mask(values), indent=2) + "\n")


class Live(NamedTuple):
    """This tuple says how to reach the replay server of a run in progress."""

    replay: str
    token: str | None


@contextlib.contextmanager
def advertising_server(folder: Path, live: Live) -> Iterator[None]:
    """Keeps live.json for the block. Only its owner can read it, since it may hold a token."""
    path = folder / LIVE
    process = psutil.Process()
    values = {"format": 1, "pid": process.pid, "started": process.create_time(), **live._asdict()}
    with contextlib.suppress(OSError):  # essential writes will report a full disk
        path.unlink(missing_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(values, file)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def find_live(folder: Path) -> Live | None:
    """Returns the run's replay server, or None unless the process that wrote live.json is alive.

    A killed run leaves its file behind, and another program may have its port by now.
    """
    try:
        values = json.loads((folder / LIVE).read_bytes())
        is_alive = abs(psutil.Process(values["pid"]).create_time() - values["started"]) < 2
    except (FileNotFoundError, ValueError, psutil.Error):
        return None
    return Live(values["replay"], values["token"]) if is_alive else None


def read_settings(folder: Path) -> Any:
    """Returns the run's settings for display, with their secrets masked."""
    return mask(parse_yaml((folder / CONFIG).read_bytes(), str(folder / CONFIG)))


def flat_settings(folder: Path) -> dict[str, str]:
    return dict(flatten(read_settings(folder)))


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields the dotted key of each nested setting, with its value as text."""
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield f"{prefix}{key}", value
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False, default=str)


def append_score(path: Path, counters: Counters, score: Mapping[str, Any]) -> None:
    place = {"steps": counters.steps, "updates": counters.updates, "stage": counters.stage}
    append_line(path, json.dumps({"format": 1, **place, "task": counters.task, **score}))


def read_scores(path: Path) -> dict[tuple[float, float, float], float]:
    """Returns mean returns by (task, stage, updates). A stage may begin between two updates."""
    rows = (row for row in read_rows(path) if row.keys() >= {"updates", "mean_return"})
    return {(r.get("task", 0), r.get("stage", 0), r["updates"]): r["mean_return"] for r in rows}
