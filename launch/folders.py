"""Chooses and claims the folder of a run."""

import contextlib
import dataclasses
import itertools
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ..core.credentials import hide
from ..core.errors import ConfigError
from ..core.files import locked, unused_name, write_atomically
from ..core.settings import dump_yaml, merge, update_yaml
from ..core.spaces import Spaces
from ..core.stopping import Stop
from ..experiment.checks import check_resumable, check_startable, nothing_to_resume
from ..experiment.config import Experiment
from ..experiment.job import Job
from ..experiment.sources import read_source
from ..learner.placement import find_placement
from ..runs.folder import (
    CONFIG,
    EVENTS,
    METRICS,
    SNAPSHOTS,
    checkpoints_in,
    has_trained,
    run_files_in,
)
from ..runs.mirror import mirrored
from ..runs.remote import Store, fetch, is_url

_SNAPSHOTS_LOCK = f"{SNAPSHOTS}/lock"


@contextlib.contextmanager
def working_folder(
    out: str | None, is_writer: bool, resume: bool, stop: Stop
) -> Iterator[Path | None]:
    """Yields the folder that --out names, or a local copy if it names a URL.

    Only the writer's copy is uploaded.
    """
    if not (out and is_url(out)):
        yield Path(out) if out else None
    elif is_writer:
        with mirrored(out, resume, stop) as folder:
            yield folder
    else:
        with tempfile.TemporaryDirectory(prefix="headrace-") as scratch:
            store = Store(out)
            with store.explaining():
                fetch(store, Path(scratch), weights=False)
            try:
                yield Path(scratch)
            except ConfigError as error:
                raise ConfigError(str(error).replace(scratch, store.url)) from None


def source_for(source: str | None, out: Path | None, resume: bool) -> str | None:
    """Returns the preset or file to read. A resumed run uses its own, unless another is named."""
    if resume and out is None:
        raise ConfigError("--resume needs --out, the folder of the run.")
    if resume and out and not source:
        if not (out / CONFIG).exists() and find_placement().rank:
            raise ConfigError(f"This machine has no {out / CONFIG}. Name the run's YAML file too.")
        if not (out / CONFIG).exists():
            raise nothing_to_resume(out)
        return str(out / CONFIG)
    return source


def can_resume(out: Path | None) -> bool:
    if out is None:
        raise ConfigError("--resume-or-start needs --out, the folder of the run.")
    return bool(checkpoints_in(out))


@contextlib.contextmanager
def claim_run_folder(
    out: Path | None,
    experiment: Experiment,
    spaces: Spaces,
    resume: bool,
    may_start_over: bool = False,
) -> Iterator[Job]:
    """Locks the run folder, and yields the job that will run in it.

    This changes nothing in the folder, and removes a new one if no run began there.
    `may_start_over` allows a folder whose run died before its first checkpoint.
    """
    job = experiment.job(spaces, out or Path(), resume)
    with contextlib.ExitStack() as stack:
        try:
            if resume:
                check_resumable(job)
            elif job.start_from:
                check_startable(job.start_from, job.spec)
            is_new = not (out and out.exists())
            title = Path(job.dataset.path).name if job.dataset else job.spec.env.id
            folder = out or _new_folder(title)
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder))
            if is_new:
                stack.callback(_remove_unless_used, folder)
            if not resume:
                _check_free(folder, experiment, may_start_over)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            is_locked = isinstance(error, BlockingIOError)
            why = "another run is using it" if is_locked else error.strerror
            raise ConfigError(f"Cannot write to {out or 'runs'}: {why}. Change --out.") from None
        yield dataclasses.replace(job, folder=folder)


def _check_free(folder: Path, experiment: Experiment, may_start_over: bool) -> None:
    """Refuses a folder that holds a run, or an unrelated file that a run would overwrite."""
    if checkpoints_in(folder):
        raise ConfigError(
            f"{folder} already holds a run. Add --resume to go on with it, or choose another --out."
        )
    written = {}
    with contextlib.suppress(ConfigError):
        written = read_source(str(folder / CONFIG))
    if written.keys() >= {"format", "env", "algorithm", "replay"} and (folder / METRICS).exists():
        if has_trained(folder) and not may_start_over:
            raise ConfigError(f"{folder} already holds a run. Remove it, or choose another --out.")
        return  # a run began here, but left nothing to resume from
    settings = experiment.as_stored()
    is_config_kept = "format" in written and merge(settings, written) == settings
    for name in run_files_in(folder):
        is_harmless = name.startswith(EVENTS) or name == _SNAPSHOTS_LOCK
        if not (is_harmless or (name == CONFIG and is_config_kept)):
            raise ConfigError(f"{folder / name} would be overwritten. Choose another --out.")


def _remove_unless_used(folder: Path) -> None:
    if not (folder / CONFIG).exists():
        (folder / _SNAPSHOTS_LOCK).unlink(missing_ok=True)
        for path in (folder / SNAPSHOTS, folder):
            with contextlib.suppress(OSError):  # someone else has put something there
                path.rmdir()


def record_settings(folder: Path, experiment: Experiment) -> None:
    """Writes config.yaml. It keeps an earlier file's comments, and sets a damaged file aside."""
    path = folder / CONFIG
    settings = hide(experiment.as_stored(), folder)
    text = dump_yaml(settings)
    if path.exists():
        try:
            read_source(str(path))
        except ConfigError:
            path.rename(unused_name(path.with_name(f"{CONFIG}.damaged")))
        else:
            text = update_yaml(path.read_bytes(), settings)
    write_atomically(path, text)


def _new_folder(title: str) -> Path:
    name = re.sub(r"[^\w-]+", "-", title) + time.strftime("-%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            if folder.exists():
                continue
            raise
        break
    return folder
