"""The run folder, format 1. This module does not import torch."""

import dataclasses
import json
from pathlib import Path

from ..core.files import write_whole
from .progress import Summary

FORMAT = 1
CONFIG, METRICS, SUMMARY, CHECKPOINTS = (
    "config.yaml",
    "metrics.jsonl",
    "summary.json",
    "checkpoints",
)


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((folder / CHECKPOINTS).glob("[0-9]" * 12))


def has_trained(folder: Path) -> bool:
    metrics = folder / METRICS
    return bool(checkpoints_in(folder)) or (metrics.exists() and metrics.stat().st_size > 0)


def write_summary(folder: Path, summary: Summary) -> None:
    values = {"format": FORMAT, **dataclasses.asdict(summary)}
    write_whole(folder / SUMMARY, json.dumps(values, indent=2) + "\n")
