"""Takes one of a sweep's runs to its end, from wherever an earlier sweep left it."""

import asyncio
import contextlib
import hashlib
import json
import re
import signal
from collections.abc import Callable
from pathlib import Path

from ..core.credentials import mask
from ..core.errors import ConfigError
from ..core.files import append_line, locked
from ..core.machine import RUNS_VARIABLE
from ..core.settings import Raw
from ..core.stopping import POLL_SECONDS, Stop, Stopped
from ..experiment.resolution import resolve
from ..experiment.sources import assign
from ..runs.folder import CONFIG, METRICS, checkpoints_in, read_rows, remove_run_files
from ..runs.progress import format_number, or_dash
from ..runs.sweeps import (
    SweepRun,
    describe_changes,
    note_run,
    read_sweep_runs,
    score_of,
)
from .commands import TrainCommand
from .display import say
from .inspector import Inspector

BASE = "settings.yaml"
_AGENT_KEYS = ("algorithm", "algorithm.type")
_LONGEST_NAME = 80
_POLL_SECONDS = 0.05

Watch = Callable[[float, float], bool]
"""A function that hears a run's steps and mean return, and says whether to prune it."""


def name_for(changes: Raw, seed: int) -> str:
    """Returns a run's name. If that cannot spell out the changes, a digest keeps it unique."""
    text = _spell(changes)
    name = re.sub(r"[^\w.,=+-]", "_", _spell(mask(changes)))[:_LONGEST_NAME]
    if name != text:
        name += "-" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return ",".join(filter(None, (name, f"seed={seed}")))


def _spell(changes: Raw) -> str:
    return describe_changes(changes).replace(", ", ",") if changes else ""


class Runner:
    def __init__(self, folder: Path, settings: Raw, jobs: int, stop: Stop) -> None:
        """Takes the settings that all runs share, and how many runs train at once."""
        self.folder = folder
        self.runs = read_sweep_runs(folder)
        self._settings = settings
        self._jobs = jobs
        self._stored = [run for run in self.runs.values() if (folder / run.name / CONFIG).exists()]
        self._defaults_by_run: dict[str, Raw] = {}
        self.failures = 0
        self._stop = stop

    async def run(self, changes: Raw, seed: int, watch: Watch = lambda *_: False) -> SweepRun:
        text = _spell(changes)
        names = (r.name for r in self.runs.values() if r.seed == seed and _spell(r.changes) == text)
        run = SweepRun(name=next(names, name_for(changes, seed)), changes=changes, seed=seed)
        out = self.folder / run.name
        if (earlier := self.runs.get(run.name)) and earlier.state in ("finished", "pruned"):
            for row in read_rows(out / METRICS):
                if "mean_return" in row:
                    watch(row["steps"], row["mean_return"])
            return earlier
        while not self._stop and _is_in_use(out):  # the runs of a killed sweep are still saving
            await asyncio.sleep(POLL_SECONDS)
        if self._stop:
            return run
        flags = ["--resume"]
        assignments = []
        if not checkpoints_in(out):
            if earlier:  # so the run is ours, and has nothing to go on from
                remove_run_files(out)
            values = self._stored_defaults(changes) | changes
            assignments = [f"{key}={json.dumps(value)}" for key, value in values.items()]
            flags = [f"--seed={seed}", "--", str(self.folder / BASE)]
        self._note(run)
        say(f"{'Resuming' if flags == ['--resume'] else 'Starting'} {run.name}.")
        run = run.model_copy(
            update=await self._train(run, [f"--out={out}", *flags], assignments, watch)
        )
        self._note(run)
        self.failures += run.state == "failed"
        outcome = f", with a score of {or_dash(format_number, score_of(out))}" * (
            run.state == "finished"
        )
        say(f"{run.name}: {run.state}{outcome}. {run.error}".rstrip())
        return run

    def _stored_defaults(self, changes: Raw) -> Raw:
        """Returns the defaults that the most similar earlier run had, where today's differ.

        A sweep that goes on under another release would otherwise compare unlike runs.
        """
        agent = [changes.get(key) for key in _AGENT_KEYS]
        alike = [r for r in self._stored if [r.changes.get(key) for key in _AGENT_KEYS] == agent]
        if not alike:
            return {}
        run = max(alike, key=lambda r: sum(r.changes.get(k) == v for k, v in changes.items()))
        if run.name not in self._defaults_by_run:
            raw = assign(self._settings, run.changes.items())
            differing: Raw = {}
            inspect = Inspector(self._stop)
            with contextlib.suppress(ConfigError, Stopped):  # the run itself will report a mistake
                now = resolve(raw, None, inspect)[0].model_dump(mode="json")
                then = resolve(raw, self.folder / run.name, inspect)[0].model_dump(mode="json")
                for group in ("algorithm", "network", "actor", "env"):
                    pairs = then[group].items()
                    differing |= {f"{group}.{k}": v for k, v in pairs if v != now[group][k]}
            self._defaults_by_run[run.name] = differing
        return self._defaults_by_run[run.name]

    def _note(self, run: SweepRun) -> None:
        self.runs[run.name] = run
        note_run(self.folder, run)

    async def _train(
        self, run: SweepRun, arguments: list[str], assignments: list[str], watch: Watch
    ) -> dict[str, str]:
        command = TrainCommand(arguments, assignments, {RUNS_VARIABLE: str(self._jobs)})
        is_pruned = False
        while not command.exit_description:
            await asyncio.sleep(_POLL_SECONDS)
            for kind, value in command.advance(self._stop, is_pruned):
                if kind == "output":
                    append_line(self.folder / f"{run.name}.log", value)
                elif kind == "progress" and value.mean_return is not None:
                    is_pruned = is_pruned or watch(value.steps, value.mean_return)
        if command.failure:
            return {"state": "failed", "error": mask(command.failure.message)}
        if command.summary and command.summary.outcome == "finished":
            return {"state": "finished"}
        if (is_pruned or self._stop) and command.child.status not in (1, -signal.SIGKILL):
            return {"state": "pruned" if is_pruned else "unfinished"}
        return {
            "state": "failed",
            "error": f"It {command.exit_description} before it had finished.",
        }


def _is_in_use(folder: Path) -> bool:
    try:
        with locked(folder):
            return False
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
