"""What an evaluation is asked for, and what it keeps of each episode."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..core.settings import Raw

MOST_ENVS = 32


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    checkpoint: str
    episodes: int
    max_steps: int
    greedy: bool
    held_out: bool
    seed: int
    video: Path | None
    changes: Raw
    """Changes to the run's `env` settings."""
    threads: int | None = None
    against: str | None = None
    """In a game: `random`, a run folder, or a checkpoint's folder."""
    opening: int | None = None
    """How many of each agent's first moves are random."""


class Played(NamedTuple):
    total: float
    length: int
    is_cut_short: bool
    info: Mapping[str, float]
