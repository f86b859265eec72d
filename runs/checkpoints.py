"""Writes, reads, ranks and prunes checkpoints. docs/failures.md describes their format."""

import contextlib
import hashlib
import json
import logging
import math
import statistics
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..agents.spec import RunSpec
from ..core.credentials import hide, mask, reveal
from ..core.errors import ConfigError, CorruptError
from ..core.files import adding_path_to_errors, flush_to_disk, unused_name, write_in_slices
from ..core.settings import Raw, Settings
from ..core.spaces import EnvConfig
from ..core.stopping import saving
from .folder import (
    CHECKPOINT_FILES,
    CHECKPOINTS,
    EVALUATIONS,
    OWN_EPISODES,
    OWN_RETURNS,
    REPLACED,
    STATE,
    SUMS,
    TENSOR_FILES,
    checkpoints_by_steps,
    checkpoints_in,
    read_scores,
    steps_of_replaced,
)
from .migrations import upgrade_checkpoint_state
from .progress import Counters

log = logging.getLogger(__name__)

FORMAT = 2
_PARTIAL = "partial"


class Scoring(Settings):
    """Scoring holds what a checkpoint's scores depend on, beyond the `env` settings of its spec."""

    evaluation: Raw = {}
    """These `eval` settings decide an evaluation's result. With no evaluations, there are none."""
    code: dict[str, str] = {}
    """These are digests of the environment and the wrappers that Python gave, by setting."""


class CheckpointState(Settings):
    format: Literal[2] = 2
    spec: RunSpec
    """The spec is that of the curriculum stage that the run had reached."""
    algorithm: dict[str, Any]
    """These are the agent's settings. `counters.steps` determines each schedule's position."""
    counters: Counters
    seconds: float
    rating: float | None = None
    """In self-play, the rating measures the policy against the pool."""
    scoring: Scoring | None = None
    """It is None where an earlier release did not record it."""


class Checkpoint(NamedTuple):
    path: Path
    state: CheckpointState
    tensors: dict[str, bytes]


def _checksums(files: dict[str, bytes]) -> bytes:
    """Returns the files' checksums, in the format of `sha256sum`."""
    lines = (f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in files.items())
    return "".join(lines).encode()


def path_for(folder: Path, steps: int) -> Path:
    return folder / CHECKPOINTS / f"{steps:012}"


def write_checkpoint(checkpoint: Checkpoint) -> None:
    """Writes a checkpoint so that a kill at any moment leaves it whole or absent.

    Off-policy updates need not bring new steps, so its folder may exist. A folder cannot be
    renamed over another. The old one therefore moves to `replaced`, where readers still find it.
    """
    path = checkpoint.path
    folder = path.parent.parent
    with saving(f"the checkpoint {path}"), adding_path_to_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        files = {f"{name}.safetensors": data for name, data in checkpoint.tensors.items()}
        state = hide(json.loads(checkpoint.state.model_dump_json()), folder)
        files[STATE] = json.dumps(state, indent=2).encode()
        _recover_unfinished(folder)
        partial = new_partial(folder)
        try:
            partial.mkdir()
            for name, data in (files | {SUMS: _checksums(files)}).items():
                with (partial / name).open("wb") as file:
                    write_in_slices(file, data)
            flush_to_disk(partial, *partial.iterdir())
            if path.exists():
                if (replaced := path.with_name(REPLACED)).exists():  # it is not a checkpoint
                    replaced.rename(unused_name(replaced.with_suffix(".damaged")))
                path.rename(replaced)
            partial.rename(path)
            flush_to_disk(path.parent)  # before any predecessor is removed
        finally:
            _recover_unfinished(folder)


def new_partial(folder: Path) -> Path:
    """Returns an unused path, hidden from readers, for a checkpoint being written or removed."""
    return unused_name(folder / CHECKPOINTS / _PARTIAL)


def _recover_unfinished(folder: Path) -> None:
    """Completes or undoes whatever a writer left unfinished. It never removes a user's file."""
    replaced = folder / CHECKPOINTS / REPLACED
    if (steps := steps_of_replaced(folder)) is not None:
        if not (successor := path_for(folder, steps)).exists():
            replaced.rename(successor)
        else:
            for path in _user_files(replaced):
                path.rename(unused_name(successor / path.name))
            replaced.rename(new_partial(folder))
    for partial in (folder / CHECKPOINTS).glob(f"{_PARTIAL}*"):
        remove_checkpoint_files(partial)


def _user_files(checkpoint: Path) -> list[Path]:
    return [path for path in checkpoint.iterdir() if path.name not in CHECKPOINT_FILES]


def remove_checkpoint_files(path: Path) -> None:
    """Removes a checkpoint's own files, and its folder if that leaves it empty."""
    with contextlib.suppress(OSError):
        for name in reversed(CHECKPOINT_FILES):
            (path / name).unlink(missing_ok=True)
        path.rmdir()


def read_checkpoint(path: Path) -> Checkpoint:
    files = _read_checked(path, [STATE])
    if (found := json.loads(files[STATE])["format"]) not in range(1, FORMAT + 1):
        raise ConfigError(f"{path} has format {found}, which needs a newer Headrace.")
    files |= _read_checked(path, [f"{name}.safetensors" for name in TENSOR_FILES])
    tensors = {name: files[f"{name}.safetensors"] for name in TENSOR_FILES}
    return Checkpoint(path, _parse_state(files[STATE], path.parent.parent), tensors)


def is_whole(path: Path) -> bool:
    """Returns whether all of a checkpoint's files are there and match their checksums."""
    try:
        _read_checked(path, CHECKPOINT_FILES[:-1])
    except CorruptError:
        return False
    return True


def _parse_state(text: bytes, folder: Path) -> CheckpointState:
    state = upgrade_checkpoint_state(reveal(json.loads(text), folder))
    return CheckpointState.model_validate_json(json.dumps(state))


def _read_checked(path: Path, names: Iterable[str]) -> dict[str, bytes]:
    try:
        files = {name: (path / name).read_bytes() for name in names}
        sums = (path / SUMS).read_bytes()
    except FileNotFoundError as error:
        raise CorruptError(f"{Path(error.filename).name} is missing") from None
    for name, data in files.items():
        if (
            _checksums({name: data}).rstrip() not in sums
        ):  # an editor may have changed the line ends
            raise CorruptError(f"{name} does not match its checksum")
    return files


def _read_first_intact(candidates: Iterable[Path], folder: Path) -> Checkpoint:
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
    for partial in (folder / CHECKPOINTS).glob(f"{_PARTIAL}*"):
        log.warning("Passing over the half-written checkpoint %s.", partial)
    _recover_unfinished(folder)
    found = checkpoints_in(folder)
    checkpoint = _read_first_intact(reversed(found), folder)
    for damaged in found[found.index(checkpoint.path) + 1 :]:
        damaged.rename(unused_name(damaged.with_suffix(".damaged")))
    return checkpoint


def readable_states(folder: Path) -> dict[Path, CheckpointState]:
    """Returns each readable checkpoint's state, oldest first, without checking its tensors."""
    states = {}
    for path in checkpoints_in(folder):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            states[path] = _parse_state((path / STATE).read_bytes(), folder)
    return states


class _Rank(NamedTuple):
    """Checkpoints are ordered by these fields, so that only like scores are ever compared."""

    task: int
    stage: int
    has_newest_env: bool
    """It tells apart the tasks of runs from before tasks were counted."""
    is_evaluated: bool
    score: float
    path: Path
    is_scored: bool


def _ranking(folder: Path) -> list[_Rank]:
    evaluated = read_scores(folder / EVALUATIONS)
    scores = read_scores(folder / OWN_RETURNS) | evaluated
    states = readable_states(folder)
    ranks = []
    for path, state in states.items():
        counters = state.counters
        key = (counters.task, counters.stage, counters.updates)
        has_newest_env = is_same_task(state.spec.env, states[max(states)].spec.env)
        place = (counters.task, counters.stage, has_newest_env)
        # Evaluations play a random opponent, which is soon beaten. They count if they end the run.
        if state.rating is not None and not (
            state.scoring and state.scoring.evaluation.get("stops")
        ):
            ranks.append(_Rank(*place, False, state.rating, path, True))
        else:
            score = scores.get(key, _training_score(counters))
            ranks.append(_Rank(*place, key in evaluated, score, path, key in scores))
    return sorted(ranks, reverse=True)


def is_same_task(one: EnvConfig, other: EnvConfig) -> bool:
    """Returns whether two settings of one run's environment give returns that can be compared."""
    keys = {"args", "wrappers", "manage_wrappers", "action_masks", "action_limit"}
    return bool(mask(one.model_dump(include=keys)) == mask(other.model_dump(include=keys)))


def best_first(folder: Path, only_scored: bool = False) -> list[Path]:
    """Returns the checkpoints, best first.

    They are ordered by latest task and stage, then by whether they were evaluated, then by score,
    and then newest first. `only_scored` leaves out those with no rating and no recorded score.
    """
    return [rank.path for rank in _ranking(folder) if rank.is_scored or not only_scored]


def _training_score(counters: Counters) -> float:
    if counters.held_out_loss is not None:
        return -counters.held_out_loss
    return statistics.fmean(counters.recent_returns[-OWN_EPISODES:] or [-math.inf])


def find_checkpoint(folder: Path, which: str = "auto") -> Checkpoint:
    """Reads the checkpoint that `which` names: `auto`, `last`, `best`, or a number of steps.

    `auto` is the best where an evaluation has judged that, and otherwise the last.
    """
    if not (found := checkpoints_in(folder)):
        raise ConfigError(f"There are no checkpoints in {folder / CHECKPOINTS}. Name a run folder.")
    if which == "auto":
        judged = [rank.path for rank in _ranking(folder)[:1] if rank.is_evaluated]
        checkpoint = _read_first_intact(dict.fromkeys((*judged, *reversed(found))), folder)
        if checkpoint.path in judged and checkpoint.path != found[-1]:
            log.warning("Taking %s, which evaluated best, and not the last checkpoint.", judged[0])
        return checkpoint
    if which in ("last", "best"):
        return _read_first_intact(
            best_first(folder) if which == "best" else reversed(found), folder
        )
    by_steps = {str(steps): path for steps, path in checkpoints_by_steps(folder).items()}
    if not (path := by_steps.get(which.lstrip("0"))):
        raise ConfigError(
            f"No checkpoint {which!r}. Choose from: auto, last, best, {', '.join(by_steps)}."
        )
    try:
        return read_checkpoint(path)
    except CorruptError as error:
        raise CorruptError(f"The checkpoint {path} is damaged: {error}.") from None


def prune(folder: Path, keep: int, pinned: Collection[Path] = ()) -> None:
    """Removes all but the newest `keep` checkpoints, each task's best and those in `pinned`.

    It also keeps any that holds a file of the user's, and any folder that it cannot read as a
    checkpoint.
    """
    older = list(readable_states(folder))[:-keep]
    best_by_task = {rank.task: rank.path for rank in reversed(_ranking(folder))}
    for old in set(older) - {*best_by_task.values(), *pinned}:
        if not _user_files(old):
            with saving(f"the removal of {old}"):
                # Renamed first, so that a crash cannot leave half of it under a checkpoint's name.
                remove_checkpoint_files(old.rename(new_partial(folder)))
