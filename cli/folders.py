"""Chooses and claims the folder of a new run."""

import fcntl
import itertools
import os
import re
import time
from pathlib import Path

from ..core.errors import ConfigError
from ..core.files import write_whole
from ..learner.run_folder import CONFIG, has_trained
from .experiment import Experiment


def claim_run_folder(out: Path | None, experiment: Experiment) -> Path:
    """Writes the resolved settings into it, and locks it for as long as this process lives."""
    try:
        folder = out or _new_folder(experiment.env.id)
        folder.mkdir(parents=True, exist_ok=True)
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        if has_trained(folder):
            raise ConfigError(f"{folder} already holds a run. Choose another --out, or remove it.")
        text = experiment.to_yaml()
        if (folder / CONFIG).exists() and not (folder / CONFIG).read_bytes().startswith(b"format:"):
            raise ConfigError(f"{folder / CONFIG} would be overwritten. Choose another --out.")
        write_whole(folder / CONFIG, text)
    except OSError as error:
        why = "another run is using it" if isinstance(error, BlockingIOError) else error.strerror
        raise ConfigError(f"Cannot write to {out or 'runs'}: {why}. Change --out.") from None
    return folder


def _new_folder(env_id: str) -> Path:
    name = re.sub(r"[^\w-]+", "-", env_id) + time.strftime("-%Y%m%d-%H%M%S")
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
