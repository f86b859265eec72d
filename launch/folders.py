"""Chooses and claims the folder of a run."""

import dataclasses
import fcntl
import itertools
import os
import re
import time
from pathlib import Path

from ..core.errors import ConfigError
from ..core.files import write_whole
from ..core.spaces import Spaces
from ..experiment.compatibility import check_resumable, check_startable, nothing_to_resume
from ..experiment.config import Experiment
from ..experiment.job import Job
from ..learner.distributed.placement import find_placement
from ..runs.folder import CONFIG, checkpoints_in, has_trained


def source_for(source: str | None, out: Path | None, resume: bool) -> str | None:
    """A run that is resumed keeps its own settings, unless others are named."""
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


def claim_run_folder(
    out: Path | None,
    experiment: Experiment,
    spaces: Spaces,
    resume: bool,
    may_start_over: bool = False,
) -> Job:
    """Writes the resolved settings into it, and locks it for as long as this process lives.

    `may_start_over` admits a run that died before its first checkpoint.
    """
    job = experiment.job(spaces, out or Path(), resume)
    try:
        if resume:  # before the run's own settings are overwritten
            check_resumable(job)
        elif job.start_from:
            check_startable(job.start_from, job.spec)
        folder = out or _new_folder(Path(job.dataset.path).name if job.dataset else job.spec.env.id)
        folder.mkdir(parents=True, exist_ok=True)
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_free = not (checkpoints_in(folder) if may_start_over else has_trained(folder))
        if not (resume or is_free):
            choice = "Add --resume to go on with it" if checkpoints_in(folder) else "Remove it"
            raise ConfigError(f"{folder} already holds a run. {choice}, or choose another --out.")
        text = experiment.to_yaml()
        if (folder / CONFIG).exists() and not (folder / CONFIG).read_bytes().startswith(b"format:"):
            raise ConfigError(f"{folder / CONFIG} would be overwritten. Choose another --out.")
        write_whole(folder / CONFIG, text)
    except OSError as error:
        why = "another run is using it" if isinstance(error, BlockingIOError) else error.strerror
        raise ConfigError(f"Cannot write to {out or 'runs'}: {why}. Change --out.") from None
    return dataclasses.replace(job, folder=folder)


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
