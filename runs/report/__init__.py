"""One self-contained HTML page about one run or several. It needs no training library."""

from collections.abc import Sequence
from pathlib import Path

from ...core.errors import ConfigError
from ...core.files import write_whole
from .page import render_page
from .run import read_runs


def write_report(folders: Sequence[Path]) -> Path:
    """Writes `report.html` into the first folder, and returns its path."""
    if not folders:
        raise ConfigError("Name at least one run folder.")
    page = render_page(read_runs(folders))
    path = folders[0] / "report.html"
    try:
        write_whole(path, page)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    return path
