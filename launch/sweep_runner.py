"""Takes one of a sweep's runs to its end, from wherever an earlier sweep left it."""

import asyncio
import hashlib
import json
import re
import signal
from collections.abc import Callable
from pathlib import Path

from ..core.credentials import mask
from ..core.files import append_line, locked
from ..core.settings import Raw
from ..core.stopping import POLL_SECONDS, Stop
from ..runs.folder import METRICS, checkpoints_in, read_rows, remove_run_files
from ..runs.progress import figure, or_dash
from ..runs.sweeps import (
    SweepRun,
    describe_changes,
    note_run,
    read_sweep_runs,
    score_of,
)
from .commands import TrainCommand
from .display import say

BASE = "settings.yaml"
_LONGEST_NAME = 80
_POLL_SECONDS = 0.05

Watch = Callable[[float, float], bool]
"""Hears a run's steps and mean return, and says whether to prune it."""


def name_for(changes: Raw, seed: int) -> str:
    """Where the name cannot spell the changes out, a digest keeps it apart from others."""
    text = _spell(changes)
    name = re.sub(r"[^\w.,=+-]", "_", _spell(mask(changes)))[:_LONGEST_NAME]
    if name != text:
        name += "-" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return ",".join(filter(None, (name, f"seed={seed}")))


def _spell(changes: Raw) -> str:
    return describe_changes(changes).replace(", ", ",") if changes else ""


class Runner:
    def __init__(self, folder: Path, stop: Stop) -> None:
        self.folder = folder
        self.runs = read_sweep_runs(folder)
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
            assignments = [f"{key}={json.dumps(value)}" for key, value in changes.items()]
            flags = [f"--seed={seed}", "--", str(self.folder / BASE)]
        self._note(run)
        say(f"{'Resuming' if flags == ['--resume'] else 'Starting'} {run.name}.")
        run = run.model_copy(
            update=await self._train(run, [f"--out={out}", *flags], assignments, watch)
        )
        self._note(run)
        self.failures += run.state == "failed"
        outcome = f", with a score of {or_dash(figure, score_of(out))}" * (run.state == "finished")
        say(f"{run.name}: {run.state}{outcome}. {run.error}".rstrip())
        return run

    def _note(self, run: SweepRun) -> None:
        self.runs[run.name] = run
        note_run(self.folder, run)

    async def _train(
        self, run: SweepRun, arguments: list[str], assignments: list[str], watch: Watch
    ) -> dict[str, str]:
        command = TrainCommand(arguments, assignments)
        is_pruned = False
        while not command.how_it_ended:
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
        return {"state": "failed", "error": f"It {command.how_it_ended} before it had finished."}


def _is_in_use(folder: Path) -> bool:
    try:
        with locked(folder):
            return False
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
