"""What checkpoints scored. That is known only after they are written, so it stands beside them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.files import append_line
from .folder import read_rows
from .progress import Counters

OWN_EPISODES = 32
"""How many episodes of training score one set of weights."""


def append_score(path: Path, counters: Counters, score: Mapping[str, Any]) -> None:
    place = {"steps": counters.steps, "updates": counters.updates, "stage": counters.stage}
    append_line(path, json.dumps({"format": 1, **place, **score}))


def read_scores(path: Path) -> dict[tuple[float, float], float]:
    """Mean returns, by stage and updates. A stage may begin between two updates."""
    rows = (row for row in read_rows(path) if row.keys() >= {"updates", "mean_return"})
    return {(row.get("stage", 0), row["updates"]): row["mean_return"] for row in rows}
