"""One self-contained HTML page about one run or several. It needs no training library."""

from collections.abc import Sequence
from pathlib import Path

from ...core.errors import ConfigError
from ...core.files import write_whole
from ..sweeps import read_plan
from .comparison import render_sweep
from .page import render_runs
from .run import read_runs


def write_report(folders: Sequence[Path]) -> Path:
    """Writes `report.html` into the first folder, and returns its path."""
    if not folders:
        raise ConfigError("Name at least one run folder.")
    is_sweep = len(folders) == 1 and folders[0].is_dir() and read_plan(folders[0])
    page = render_sweep(folders[0]) if is_sweep else render_runs(read_runs(folders))
    path = folders[0] / "report.html"
    try:
        write_whole(path, page)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    return path
