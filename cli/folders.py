"""Chooses and claims the folder of a run."""

import fcntl
import itertools
import os
import re
import time
from pathlib import Path

from ..core.errors import ConfigError
from ..core.files import write_whole
from ..core.spaces import Spaces
from ..learner.checkpoints import readable_states
from ..learner.placement import find_placement
from ..learner.run_folder import CONFIG, checkpoints_in, has_trained
from .experiment import Experiment


def source_for(source: str | None, out: Path | None, resume: bool) -> str | None:
    """A run that is resumed keeps its own settings, unless others are named."""
    if resume and out is None:
        raise ConfigError("--resume needs --out, the folder of the run.")
    if resume and out and not source:
        if not (out / CONFIG).exists() and find_placement().rank:
            raise ConfigError(f"This machine has no {out / CONFIG}. Name the run's YAML file too.")
        if not (out / CONFIG).exists():
            raise _nothing_to_resume(out)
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
) -> Path:
    """Writes the resolved settings into it, and locks it for as long as this process lives.

    `may_start_over` admits a run that died before its first checkpoint.
    """
    try:
        folder = out or _new_folder(experiment.env.id)
        if resume:
            _check_resumable(folder, experiment, spaces)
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
    return folder


def _nothing_to_resume(folder: Path) -> ConfigError:
    return ConfigError(
        f"{folder} has no checkpoint to resume from. Check --out, or start a run without --resume."
    )


def _check_resumable(folder: Path, experiment: Experiment, spaces: Spaces) -> None:
    """Comes before the run's own settings are overwritten."""
    if not checkpoints_in(folder):
        raise _nothing_to_resume(folder)
    for state in list(readable_states(folder).values())[-1:]:
        old, new = state.spec, experiment.spec(spaces)
        fixed = {
            "env.id": (old.env.id, new.env.id),
            "env.frame_stack": (old.env.frame_stack, new.env.frame_stack),
            "algorithm.type": (state.algorithm["type"], experiment.algorithm.type),
        }
        for key, value in new.network.model_dump(mode="json", exclude={"precision"}).items():
            fixed[f"network.{key}"] = (getattr(old.network, key), value)
        for setting, (then, now) in fixed.items():
            if then != now:
                raise ConfigError(
                    f"{folder} was trained with {setting} = {then!r}, so it cannot be resumed with "
                    f"{now!r}. Change it back, or start a run in another folder."
                )
        if old.spaces != spaces:
            raise ConfigError(f"{folder} was trained on other spaces. Change `env` back.")
        if state.counters.stage > len(experiment.curriculum):
            raise ConfigError(f"{folder} is in stage {state.counters.stage}: restore `curriculum`.")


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
