"""Runs a sweep from Python, and gives its results as objects."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ..core.errors import ConfigError
from ..core.objects import Objects
from ..core.settings import Count, Settings, validate
from ..runs.remote import is_url
from ..runs.report import write_report
from ..runs.sweeps import compare, read_groups, read_plan, read_sweep_runs
from .children import run_job
from .notebook import sweep_html
from .runs import Location, Run, load_run
from .settings import (
    SettingsConverter,
    as_assignments,
    gathered,
    recall_objects,
    remember_objects,
    source_path,
)


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    """A `SweepResult` says how one combination of settings did, over its seeds.

    Attributes:
        settings: The swept values, by dotted key, as they were given. `train` takes this dict.
        score: The interquartile mean of `scores`.
        low: The lower end of the score's 95% interval.
        high: The upper end of that interval.
        scores: Each seed's last evaluation, or without evaluations, its mean return in training.
        runs: Each seed's run.
    """

    settings: dict[str, Any]
    score: float
    low: float
    high: float
    scores: list[float]
    runs: list[Run] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A `Sweep` holds the results of `sweep`. In a notebook, it displays them as a table.

    Attributes:
        folder: The folder that holds the runs and `report.html`.
        results: The combinations that finished with a score, the best first.
        verdict: Whether the best two can be told apart, in words. It is empty with only one.
    """

    folder: Path
    results: list[SweepResult]
    verdict: str

    @property
    def best(self) -> SweepResult:
        """The result with the highest score. Read `verdict` before trusting it."""
        if not self.results:
            raise ConfigError("No run of the sweep has a score. Train until episodes end.")
        return self.results[0]

    def report(self) -> Path:
        """Writes the sweep's `report.html` again, and returns its path."""
        return write_report([self.folder])

    def _repr_html_(self) -> str:
        return sweep_html(self.folder, self.verdict)


class _Counts(Settings):
    seeds: Count | None
    trials: Count | None
    jobs: Annotated[Count, Field(le=1024)] | None


def sweep(
    source: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    out: Location,
    grid: Mapping[str, Sequence[Any]] | None = None,
    search: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | None = None,
    trials: int | None = None,
    jobs: int | None = None,
    resume: bool = False,
    **keywords: Any,
) -> Sweep:
    """Trains over seeds and settings, and compares them, as `headrace sweep` does.

    ```python
    found = sweep(env=make_env, steps=50_000, grid={"network": ["mlp", MyNet]}, out="nets")
    found.best.runs[0].evaluate()
    ```

    Args:
        source: The name of a preset, or the path of a YAML file.
        settings: Values that override those of `source`, nested or by dotted key.
        out: The sweep's folder, on this machine.
        grid: The values to try for each dotted key, in every combination. They may be objects.
        search: For each dotted key, a tuple `(low, high)` or a list of choices, from which Optuna
            chooses. It needs the `sweep` extra, and cannot be combined with `grid`.
        seeds: How many seeds each combination gets. The default is 3, or 1 in a search.
        trials: How many combinations a search tries. The default is 20.
        jobs: How many runs train at once. The default is as many as fit the cores.
        resume: Whether to go on with the sweep in `out`. Runs that have finished are kept.
        **keywords: Any top-level setting, as in `train`.

    Raises:
        ConfigError: If the settings or the folder cannot be used.
        HeadraceError: If a run fails. The others are finished first.
    """
    folder = _check_folder(out, resume)
    converter = SettingsConverter()
    counts = dict(converter.convert({"seeds": seeds, "trials": trials, "jobs": jobs}))
    assignments = as_assignments(converter.convert(gathered(settings, keywords)))
    originals: dict[tuple[str, str], Any] = {}

    def spell(key: str, values: Any, may_be_range: bool) -> str:
        if isinstance(values, str | Mapping) or not hasattr(values, "__iter__"):
            raise ConfigError(f"{key!r} needs a list of values to try, and not {values!r}.")
        given = list(values)
        texts = [json.dumps(converter.plain(value, key)) for value in given]
        if may_be_range and isinstance(values, tuple):
            return f"{key}={'..'.join(texts)}"
        originals.update({(key, text): value for text, value in zip(texts, given, strict=True)})
        return f"{key}={', '.join(texts)}"

    plan = {
        "grid": [spell(key, values, False) for key, values in (grid or {}).items()],
        "search": [spell(key, values, True) for key, values in (search or {}).items()],
        **dict(validate(_Counts, counts)),
    }
    objects = _with_earlier(converter.objects, folder)
    try:
        run_job(
            "sweep",
            objects,
            out=folder,
            source=source_path(source),
            assignments=assignments,
            **plan,
        )
    finally:
        for name in read_sweep_runs(folder) if folder.is_dir() else ():
            remember_objects(folder / name, objects)
    groups = read_groups(folder)
    results = []
    for group in groups:
        changes = group.runs[0].changes.items()
        results.append(
            SweepResult(
                settings={k: originals.get((k, json.dumps(v)), v) for k, v in changes},
                score=group.score.value,
                low=group.score.low,
                high=group.score.high,
                scores=group.scores,
                runs=[load_run(folder / run.name) for run in group.runs],
            )
        )
    verdict = compare(groups[0], groups[1], groups) if len(groups) > 1 else ""
    return Sweep(folder=folder.absolute(), results=results, verdict=verdict)


def _check_folder(out: Location, resume: bool) -> Path:
    """Returns the folder. A class of the same name may have changed, so no resume is implicit."""
    if is_url(os.fspath(out)):
        raise ConfigError("A sweep needs a folder on this machine. Change `out`.")
    folder = Path(out)
    has_sweep = folder.is_dir() and read_plan(folder) is not None
    if resume and not has_sweep:
        raise ConfigError(f"{folder} holds no sweep to resume. Check `out`.")
    if has_sweep and not resume:
        raise ConfigError(
            f"{folder} already holds a sweep. Add `resume=True` to go on with it, or choose "
            "another `out`."
        )
    return folder


def _with_earlier(objects: Objects, folder: Path) -> Objects:
    """Adds the objects that this process gave the sweep before, where none is given again."""
    pickles: dict[str, bytes] = {}
    for name in read_sweep_runs(folder) if folder.is_dir() else ():
        pickles |= recall_objects(folder / name).pickles
    return Objects(pickles | objects.pickles, objects.registrations)
