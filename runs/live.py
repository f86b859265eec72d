"""Where a run that is going on can be asked about itself."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from .folder import LIVE


class Live(NamedTuple):
    replay: str
    token: str | None


@contextlib.contextmanager
def showing_live(folder: Path, live: Live) -> Iterator[None]:
    """Only the run's owner can read the file, since it may hold a token."""
    path = folder / LIVE
    process = psutil.Process()
    values = {"format": 1, "pid": process.pid, "started": process.create_time(), **live._asdict()}
    with contextlib.suppress(OSError):  # a full disk is told of by those that need it
        path.unlink(missing_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(values, file)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def find_live(folder: Path) -> Live | None:
    """A killed run leaves its file behind, and another program may have its port by now."""
    try:
        values = json.loads((folder / LIVE).read_bytes())
        is_alive = abs(psutil.Process(values["pid"]).create_time() - values["started"]) < 2
    except (FileNotFoundError, ValueError, psutil.Error):
        return None
    return Live(values["replay"], values["token"]) if is_alive else None
