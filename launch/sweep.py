"""`headrace sweep`: plans runs over seeds and settings, trains them, and compares them."""

import asyncio
import contextlib
import functools
import itertools
import json
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ..core.credentials import SECRETS, hide, mask
from ..core.errors import ConfigError, HeadraceError
from ..core.files import PARTIAL, locked, write_atomically
from ..core.imports import require_extra
from ..core.machine import usable_cores
from ..core.settings import Raw, parse_yaml
from ..core.stopping import Stop
from ..experiment.config import Experiment
from ..experiment.resolution import resolve
from ..experiment.sources import assign
from ..runs.report import write_report
from ..runs.sweeps import (
    SWEEP,
    SweepPlan,
    describe_ranking,
    logger_failures,
    read_plan,
    read_sweep_runs,
)
from .display import say
from .inspector import Inspector
from .sweep_runner import BASE, Runner

_MAX_RUNS = 10_000
_USUAL_SEEDS = 3
_USUAL_TRIALS = 20

_CORES_FOR_A_CNN = 4
_EXAMPLES = 8
_MAX_LISTED = 10

Work = Callable[[], Awaitable[object]]


def make_plan(
    folder: Path,
    settings: Raw,
    seeds: int | None,
    grid: Sequence[str],
    search: Sequence[str],
    trials: int | None,
) -> SweepPlan:
    """Returns the plan. It takes what is left out from the folder's earlier sweep, if any."""
    earlier = read_plan(folder)
    lists = {k: parse_yaml(f"[{v}]", f"--grid {k}") for k, v in _by_key("--grid", grid).items()}
    ranges = _by_key("--search", search)
    if earlier:
        settings = settings or earlier.settings
        lists = lists or earlier.grid
        ranges = ranges or earlier.search
        seeds = seeds or earlier.seeds
        trials = trials or earlier.trials
    plan = SweepPlan(
        settings=json.loads(json.dumps(settings, default=str)),
        seeds=seeds or (1 if ranges else _USUAL_SEEDS),
        grid=json.loads(json.dumps(lists, default=str)),
        search=ranges,
        trials=(trials or _USUAL_TRIALS) if ranges else 0,
    )
    if (lists and ranges) or (trials and not ranges):
        raise ConfigError("Give either --grid, or --search with --trials.")
    if not 0 < plan.seeds * (plan.trials or math.prod(map(len, lists.values()))) <= _MAX_RUNS:
        raise ConfigError(f"A sweep has 1 to {_MAX_RUNS:,} runs. Change --grid or --seeds.")
    if earlier and _kind(earlier) != _kind(plan):
        raise ConfigError(
            f"{folder} holds a sweep with other settings or keys. To go on with it, leave them "
            "out. For a new sweep, change --out."
        )
    return plan


def _kind(plan: SweepPlan) -> object:
    return (mask(plan.settings), list(plan.grid), list(plan.search.items()))


def _by_key(flag: str, texts: Sequence[str]) -> dict[str, str]:
    found = {}
    for text in texts:
        key, equals, values = (part.strip() for part in text.partition("="))
        if not (key and equals) or key in found or key == "seed":
            raise ConfigError(f"{flag} takes KEY=A,B once for each key but seed, not {text!r}.")
        found[key] = values
    return found


@contextlib.contextmanager
def claim_sweep_folder(folder: Path, plan: SweepPlan) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder))
            others = (p for p in folder.iterdir() if p.name != SECRETS and PARTIAL not in p.name)
            if any(others) and not (folder / SWEEP).exists():
                raise ConfigError(f"{folder} is not empty, and holds no sweep. Change --out.")
            hidden = hide(plan.model_dump(mode="json"), folder)
            write_atomically(folder / SWEEP, json.dumps(hidden, indent=2) + "\n")
            write_atomically(folder / BASE, json.dumps(hidden["settings"], indent=2) + "\n")
        except OSError as error:
            why = "it is in use" if isinstance(error, BlockingIOError) else error.strerror
            raise ConfigError(f"Cannot write to {folder}: {why}. Change --out.") from None
        yield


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
        jobs = jobs or _runs_that_fit(experiment)
        runner = Runner(folder, plan.settings, jobs, stop)
        # Seed by seed, so that a sweep that is cut short has something for every setting.
        works: list[Work] = [functools.partial(runner.run, c, s) for s in seeds for c in grid]
        if plan.search:
            search = Search(plan.search, seeds, experiment.steps)
            count = max(plan.trials, search.enqueue_earlier(runner))
            works = [functools.partial(search.run_trial, runner)] * count
        asyncio.run(_work_off(iter(works), jobs, stop))
        _sum_up(folder)
    if stop:
        say(f"Sweep ended: {stop.reason}. The same command goes on with it.")
    if runner.failures:
        raise HeadraceError(f"{runner.failures} of the runs failed. The same command tries again.")


def _first_that_resolves(settings: Raw, candidates: Iterable[Raw], stop: Stop) -> Experiment:
    """Returns the first valid experiment. A mistake that all candidates have is raised at once."""
    refusals = []
    for changes in candidates:
        try:
            return resolve(assign(settings, changes.items()), None, Inspector(stop))[0]
        except ConfigError as error:
            refusals.append(error)
    raise refusals[0]


def _runs_that_fit(experiment: Experiment) -> int:
    actors = experiment.actor.count * max(1, experiment.actor.processes(experiment.env))
    for_a_rank = experiment.learner.threads
    for_a_rank = for_a_rank or (1 if experiment.network.type == "mlp" else _CORES_FOR_A_CNN)
    return max(1, usable_cores() // (actors + experiment.learner.count * for_a_rank))


async def _work_off(works: Iterator[Work], jobs: int, stop: Stop) -> None:
    async def take_turns() -> None:
        while not stop and (work := next(works, None)):
            await work()

    await asyncio.gather(*(take_turns() for _ in range(jobs)))


def _sum_up(folder: Path) -> None:
    for line in describe_ranking(folder, _MAX_LISTED):
        say(line)
    failures = [
        f"{n}: {text}" for n in read_sweep_runs(folder) for text in logger_failures(folder / n)
    ]
    for line in failures[:_MAX_LISTED]:
        say(line, error=True)
    if (more := len(failures) - _MAX_LISTED) > 0:
        say(f"The report lists {more} more failures of loggers.", error=True)
    say(f"Wrote {write_report([folder])}.")
