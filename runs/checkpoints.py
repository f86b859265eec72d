"""Checkpoints, as docs/failures.md describes them."""

import contextlib
import hashlib
import json
import logging
import math
import shutil
import statistics
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from ..agents.spec import RunSpec
from ..core.errors import ConfigError, CorruptError
from ..core.files import naming, put_in_place
from ..core.settings import Extended
from .folder import CHECKPOINTS, EVALUATIONS, OWN_RETURNS, SUMS, checkpoints_in
from .progress import Counters
from .scores import OWN_EPISODES, read_scores

log = logging.getLogger(__name__)

FORMAT = 2
TENSOR_FILES = ("policy", "algorithm", "optimizer")
_STATE = "state.json"
_PARTIAL = "partial"
_REPLACED = "replaced"


class CheckpointState(Extended):
    later_fields = ("rating",)

    format: Literal[1, 2] = 1
    """That of its spec, so that what format 1 can hold stays in format 1."""
    spec: RunSpec
    """At the stage that the run had reached."""
    algorithm: dict[str, Any]
    """Its settings. A schedule stands where `counters.steps` puts it."""
    counters: Counters
    seconds: float
    rating: float | None = None
    """Against the pool, in self-play."""


class Checkpoint(NamedTuple):
    path: Path
    state: CheckpointState
    tensors: dict[str, bytes]


def _sums(files: dict[str, bytes]) -> bytes:
    """As `sha256sum` writes and checks them."""
    lines = (f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in files.items())
    return "".join(lines).encode()


def path_for(folder: Path, steps: int) -> Path:
    return folder / CHECKPOINTS / f"{steps:012}"


def write_checkpoint(checkpoint: Checkpoint) -> None:
    files = {f"{name}.safetensors": data for name, data in checkpoint.tensors.items()}
    files[_STATE] = checkpoint.state.model_dump_json(indent=2).encode()
    partial = checkpoint.path.with_name(_PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    replaced = checkpoint.path.with_name(_REPLACED)
    try:
        with naming(checkpoint.path):
            partial.mkdir(parents=True)
            for name, data in (files | {SUMS: _sums(files)}).items():
                (partial / name).write_bytes(data)
            shutil.rmtree(replaced, ignore_errors=True)
            if checkpoint.path.exists():  # off-policy updates need not bring new steps
                checkpoint.path.rename(replaced)
            put_in_place(partial, checkpoint.path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        if replaced.exists() and not checkpoint.path.exists():
            replaced.rename(checkpoint.path)
    shutil.rmtree(replaced, ignore_errors=True)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        text = (path / _STATE).read_bytes()
        sums = (path / SUMS).read_bytes()
        _check(_STATE, text, sums)
        if (found := json.loads(text)["format"]) not in range(1, FORMAT + 1):
            raise ConfigError(f"{path} has format {found}, which needs a newer Headrace.")
        tensors = {name: (path / f"{name}.safetensors").read_bytes() for name in TENSOR_FILES}
    except FileNotFoundError as error:
        raise CorruptError(f"{Path(error.filename).name} is missing") from None
    for name, data in tensors.items():
        _check(f"{name}.safetensors", data, sums)
    return Checkpoint(path, CheckpointState.model_validate_json(text), tensors)


def _check(name: str, data: bytes, sums: bytes) -> None:
    if _sums({name: data}).rstrip() not in sums:  # an editor may have changed the line ends
        raise CorruptError(f"{name} does not match its checksum")


def first_good(candidates: Iterable[Path], folder: Path) -> Checkpoint:
    for path in candidates:
        try:
            return read_checkpoint(path)
        except CorruptError as error:
            log.warning("Passing over the damaged checkpoint %s: %s.", path, error)
    raise ConfigError(f"{folder} has no whole checkpoint. Restore one, or start a new run.")


def restore_newest(folder: Path) -> Checkpoint:
    """Reads the newest whole checkpoint.

    Sets aside any newer, damaged ones, whose names the resumed run will need.
    """
    if (partial := folder / CHECKPOINTS / _PARTIAL).exists():
        log.warning("Passing over the half-written checkpoint %s.", partial)
    found = checkpoints_in(folder)
    checkpoint = first_good(reversed(found), folder)
    for damaged in found[found.index(checkpoint.path) + 1 :]:
        shutil.rmtree(aside := damaged.with_suffix(".damaged"), ignore_errors=True)
        damaged.rename(aside)
    return checkpoint


def readable_states(folder: Path) -> dict[Path, CheckpointState]:
    """Each checkpoint's state, oldest first. Its tensors are not checked."""
    states = {}
    for path in checkpoints_in(folder):
        with contextlib.suppress(OSError, ValidationError):
            states[path] = CheckpointState.model_validate_json((path / _STATE).read_bytes())
    return states


def best_first(folder: Path, only_scored: bool = False) -> list[Path]:
    """Orders by latest stage, then those that were evaluated, then merit, then newest."""
    evaluated = read_scores(folder / EVALUATIONS)
    scores = read_scores(folder / OWN_RETURNS) | evaluated
    merits = []
    for path, state in readable_states(folder).items():
        counters = state.counters
        place = (counters.stage, counters.updates)
        if state.rating is not None:  # an evaluation is against random play, which is soon beaten
            merits.append((counters.stage, True, state.rating, path))
        elif place in scores or not only_scored:
            merit = scores.get(place, _merit_so_far(counters))
            merits.append((counters.stage, place in evaluated, merit, path))
    return [path for *_, path in sorted(merits, reverse=True)]


def _merit_so_far(counters: Counters) -> float:
    if counters.held_out_loss is not None:
        return -counters.held_out_loss
    return statistics.fmean(counters.recent_returns[-OWN_EPISODES:] or [-math.inf])


def find_checkpoint(folder: Path, which: str) -> Checkpoint:
    """`which` is `last`, `best`, or the steps of one."""
    if not (found := checkpoints_in(folder)):
        raise ConfigError(f"There are no checkpoints in {folder / CHECKPOINTS}. Name a run folder.")
    if which in ("last", "best"):
        return first_good(best_first(folder) if which == "best" else reversed(found), folder)
    by_steps = {path.name.lstrip("0"): path for path in found}
    if not (path := by_steps.get(which.lstrip("0"))):
        raise ConfigError(
            f"No checkpoint {which!r}. Choose from: last, best, {', '.join(by_steps)}."
        )
    try:
        return read_checkpoint(path)
    except CorruptError as error:
        raise CorruptError(f"The checkpoint {path} is damaged: {error}.") from None


def prune(folder: Path, keep: int, pinned: Collection[Path] = ()) -> None:
    for old in set(checkpoints_in(folder)[:-keep]) - {*best_first(folder)[:1], *pinned}:
        # Renamed first, so that a crash cannot leave half of it under a checkpoint's name.
        shutil.rmtree(old.rename(old.with_name(_PARTIAL)))
