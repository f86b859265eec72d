"""Writes the report: one self-contained HTML page about a run, several runs or a sweep.

`records` reads the run folders, `charts` decides what is plotted, and the Jinja templates in this
folder lay the page out. None of them needs a training library.
"""

import base64
import hashlib
import importlib.resources
import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jinja2

from ...core.credentials import mask
from ...core.errors import ConfigError
from ...core.files import write_atomically
from ..folder import METRICS, WARNINGS
from ..progress import duration, format_integer, format_number, or_dash
from ..sweeps import compare, logger_failures, read_groups, read_plan, read_sweep_runs
from .charts import COLOURS, chart_sections, colour, sweep_chart
from .records import RunRecord, read_runs

_ERROR_CHARACTERS = 300


def write_report(folders: Sequence[Path]) -> Path:
    """Writes `report.html` into the first folder, and returns its path."""
    if not folders:
        raise ConfigError("Name at least one run folder.")
    is_sweep = len(folders) == 1 and folders[0].is_dir() and read_plan(folders[0])
    page = _sweep_page(folders[0]) if is_sweep else _runs_page(read_runs(folders))
    path = folders[0] / "report.html"
    try:
        write_atomically(path, page)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    return path


def _runs_page(runs: Sequence[RunRecord]) -> str:
    different = {}
    shared_by_section = defaultdict[str, dict[str, str]](dict)
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = [run.settings.get(key, "\N{EN DASH}") for run in runs]
        if len(set(values)) > 1:
            different[key] = values
        else:
            shared_by_section[key.partition(".")[0] if "." in key else ""][key] = values[0]
    return _render(
        "runs.html",
        title=", ".join(run.name for run in runs),
        runs=runs,
        sections=chart_sections(runs),
        different_settings=different,
        shared_settings=[settings for _, settings in sorted(shared_by_section.items())],
    )


def _sweep_page(folder: Path) -> str:
    groups = read_groups(folder)
    best = groups[:COLOURS]
    runs = []
    for run in read_sweep_runs(folder).values():
        errors = (mask(run.error).strip(), *logger_failures(folder / run.name))
        error = " ".join(text[-_ERROR_CHARACTERS:] for text in errors).strip()
        runs.append((run.name, run.state, error))
    return _render(
        "sweep.html",
        title=folder.resolve().name,
        groups=groups,
        best=best,
        chart=sweep_chart(folder, best),
        verdicts=[(a, b, compare(a, b, groups)) for a, b in itertools.combinations(best, 2)],
        runs=runs,
    )


def _render(template: str, **values: object) -> str:
    """Fills in a template. Every value is escaped, so that a user's text stays text."""
    jinja = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    jinja.globals.update(METRICS=METRICS, WARNINGS=WARNINGS)
    jinja.filters.update(
        colour=colour,
        duration=partial(or_dash, duration),
        format_number=partial(or_dash, format_number),
        format_integer=partial(or_dash, format_integer),
    )
    script = f"/* uPlot: {_read('uplot-licence.txt')} */\n{_read('uplot.js')}\n{_read('charts.js')}"
    page = jinja.get_template(template).render(
        values,
        style=_read("uplot.css") + _read("style.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    # A folder's name need not be valid UTF-8. Browsers then show a replacement character.
    return page.encode(errors="xmlcharrefreplace").decode()


def _read(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text("utf-8")
