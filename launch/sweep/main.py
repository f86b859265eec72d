"""Runs a sweep's plan, as many runs at once as the cores allow, and reports on it."""

import asyncio
import functools
import itertools
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path

from ...core.errors import ConfigError, HeadraceError
from ...core.extras import require_extra
from ...core.machine import usable_cores
from ...core.settings import Raw
from ...core.stopping import Stop
from ...experiment.config import Experiment
from ...experiment.resolution import resolve
from ...experiment.sources import assign
from ...runs.labels import figure
from ...runs.report import write_report
from ...runs.sweeps import SweepPlan, compare, logger_failures, read_groups, read_sweep_runs
from ..display import say
from .planning import claim_sweep_folder
from .runner import Runner

_CORES_FOR_A_CNN = 4
_EXAMPLES = 8
_MOST_LISTED = 10

Work = Callable[[], Awaitable[object]]


def run_sweep(folder: Path, plan: SweepPlan, jobs: int | None, stop: Stop) -> None:
    grid = [dict(zip(plan.grid, v, strict=True)) for v in itertools.product(*plan.grid.values())]
    grid = list({json.dumps(changes): changes for changes in grid}.values())
    examples = grid
    if plan.search:
        require_extra("sweep", "optuna")
        from .search import Search

        examples = [Search(plan.search, range(1), None).example() for _ in range(_EXAMPLES)]
    experiment = _first_that_resolves(plan.settings, examples, stop)
    if experiment.self_play.enabled and not experiment.eval.every_steps:
        raise ConfigError(
            "A rating holds only within its run, so a sweep of self-play needs evaluations to "
            "compare. Set eval.every_steps."
        )
    first_seed = experiment.seed if "seed" in plan.settings else 1
    seeds = range(first_seed, first_seed + plan.seeds)
    with claim_sweep_folder(folder, plan):
        runner = Runner(folder, stop)
        # Seed by seed, so that a sweep that is cut short has something for every setting.
        works: list[Work] = [functools.partial(runner.run, c, s) for s in seeds for c in grid]
        if plan.search:
            search = Search(plan.search, seeds, experiment.steps)
            count = max(plan.trials, search.go_through(runner))
            works = [functools.partial(search.try_one, runner)] * count
        asyncio.run(_work_off(iter(works), jobs or _runs_that_fit(experiment), stop))
        _sum_up(folder)
    if stop:
        say(f"Sweep ended: {stop.reason}. The same command goes on with it.")
    if runner.failures:
        raise HeadraceError(f"{runner.failures} of the runs failed. The same command tries again.")


def _first_that_resolves(settings: Raw, candidates: Iterable[Raw], stop: Stop) -> Experiment:
    """A mistake in all of them is refused at once. One in a few fails only their runs."""
    refusals = []
    for changes in candidates:
        try:
            return resolve(assign(settings, changes.items()), None, stop)[0]
        except ConfigError as error:
            refusals.append(error)
    raise refusals[0]


def _runs_that_fit(experiment: Experiment) -> int:
    actors = experiment.actor.count * max(1, experiment.env.processes)
    for_a_rank = experiment.learner.threads
    for_a_rank = for_a_rank or (1 if experiment.network.type == "mlp" else _CORES_FOR_A_CNN)
    return max(1, usable_cores() // (actors + experiment.learner.count * for_a_rank))


async def _work_off(works: Iterator[Work], jobs: int, stop: Stop) -> None:
    async def take_turns() -> None:
        while not stop and (work := next(works, None)):
            await work()

    await asyncio.gather(*(take_turns() for _ in range(jobs)))


def _sum_up(folder: Path) -> None:
    groups = read_groups(folder)
    for group in groups[:_MOST_LISTED]:
        value, low, high = map(figure, group.score)
        seeds = f" ({low} to {high}) over {len(group.runs)} seeds" * (len(group.runs) > 1)
        say(f"{group.name}: {value}{seeds}")
    if len(groups) > 1:
        say(f"The best two: {compare(*groups[:2])}")
    failures = [
        f"{n}: {text}" for n in read_sweep_runs(folder) for text in logger_failures(folder / n)
    ]
    for line in failures[:_MOST_LISTED]:
        say(line, error=True)
    if (more := len(failures) - _MOST_LISTED) > 0:
        say(f"The report lists {more} more failures of loggers.", error=True)
    say(f"Wrote {write_report([folder])}.")
