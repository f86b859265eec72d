"""The run folder, format 1."""

import dataclasses
import itertools
import json
from pathlib import Path

from pydantic import TypeAdapter

from ..core.files import write_whole
from .progress import Summary

FORMAT = 1
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
CHECKPOINTS = "checkpoints"
WARNINGS = "warnings.jsonl"
SNAPSHOTS = "snapshots"


def checkpoints_in(folder: Path) -> list[Path]:
    """The checkpoints' folders, oldest first."""
    return sorted((folder / CHECKPOINTS).glob("[0-9]" * 12))


def has_trained(folder: Path) -> bool:
    metrics = folder / METRICS
    return bool(checkpoints_in(folder)) or (metrics.exists() and metrics.stat().st_size > 0)


def set_aside_undone(folder: Path, steps: int) -> None:
    """Moves away the lines of updates that a resume undoes, and any that a crash cut off."""
    for path in (folder / METRICS, folder / WARNINGS):
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
        kept = list(itertools.takewhile(lambda line: _is_within(line, steps), lines))
        if undone := lines[len(kept) :]:
            with path.with_stem(f"{path.stem}-undone").open("a", encoding="utf-8") as aside:
                aside.write("".join(undone).rstrip("\n") + "\n")
            write_whole(path, "".join(kept))


def _is_within(line: str, steps: int) -> bool:
    try:
        return line.endswith("\n") and bool(json.loads(line)["steps"] <= steps)
    except ValueError:
        return False


def append_warning(folder: Path, steps: int, seconds: float, kind: str, message: str) -> None:
    line = json.dumps({"steps": steps, "seconds": seconds, "kind": kind, "message": message})
    with (folder / WARNINGS).open("a", encoding="utf-8") as file:
        file.write(line + "\n")


def read_summary(folder: Path) -> Summary | None:
    try:
        return TypeAdapter(Summary).validate_json((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None


def write_summary(folder: Path, summary: Summary) -> None:
    values = {"format": FORMAT, **dataclasses.asdict(summary)}
    write_whole(folder / SUMMARY, json.dumps(values, indent=2) + "\n")
