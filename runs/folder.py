"""The run folder, format 1."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import TypeAdapter
from pydantic_core import from_json

from ..core.files import append_line, naming, replacing, write_whole
from .progress import Summary

FORMAT = 1
CONFIG = "config.yaml"
CONFIG_FORMAT = 2
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
CHECKPOINTS = "checkpoints"
SUMS = "SHA256SUMS"
WARNINGS = "warnings.jsonl"
SNAPSHOTS = "snapshots"
EVALUATIONS = "evaluations.jsonl"
OWN_RETURNS = "own-returns.jsonl"
VIDEOS = "videos"

_LONGEST_LINE = 1 << 20
_LARGEST = 1e100  # leaves out NaN and infinity, and lets no sum overflow

Row = dict[str, float]


def checkpoints_in(folder: Path) -> list[Path]:
    """The checkpoints' folders, oldest first."""
    return sorted(path for path in (folder / CHECKPOINTS).glob("[0-9]" * 12) if path.is_dir())


def has_trained(folder: Path) -> bool:
    metrics = folder / METRICS
    return bool(checkpoints_in(folder)) or (metrics.exists() and metrics.stat().st_size > 0)


def set_aside_undone(folder: Path, steps: int, updates: int) -> None:
    """Moves away the lines of updates that a resume undoes, and all that is not a row."""
    for path in (folder / name for name in (METRICS, WARNINGS, EVALUATIONS, OWN_RETURNS)):
        if all(_is_kept(line, steps, updates) and line.endswith(b"\n") for line in _lines(path)):
            continue
        aside = path.with_stem(f"{path.stem}-undone")
        with replacing(path) as kept, naming(aside), aside.open("ab") as undone:
            for line in _lines(path):
                file = kept if _is_kept(line, steps, updates) else undone
                file.write(line if line.endswith(b"\n") else line + b"\n")


def _lines(path: Path) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        yield from iter(lambda: file.readline(_LONGEST_LINE), b"")


def _is_kept(line: bytes, steps: int, updates: int) -> bool:
    """Off-policy updates need not bring new steps, so both counts matter."""
    try:
        row = json.loads(line)
        return bool(row["steps"] <= steps and row.get("updates", 0) <= updates)
    except (ValueError, TypeError, KeyError, RecursionError):
        return False


def read_rows(path: Path) -> Iterator[Row]:
    return parse_rows(_lines(path))


def parse_rows(lines: Iterable[bytes]) -> Iterator[Row]:
    """Skips what is not a row, such as a line that is still being written."""
    for line in lines:
        with contextlib.suppress(ValueError, AttributeError):
            row = {
                name: value
                for name, value in from_json(line).items()
                if type(value) in (float, int) and abs(value) < _LARGEST
            }
            if "steps" in row:
                yield row


def append_warning(folder: Path, steps: int, seconds: float, kind: str, message: str) -> None:
    line = json.dumps({"steps": steps, "seconds": seconds, "kind": kind, "message": message})
    append_line(folder / WARNINGS, line)


def read_summary(folder: Path) -> Summary | None:
    try:
        return TypeAdapter(Summary).validate_json((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None


def write_summary(folder: Path, summary: Summary) -> None:
    values = {"format": FORMAT, **dataclasses.asdict(summary)}
    write_whole(folder / SUMMARY, json.dumps(values, indent=2) + "\n")
