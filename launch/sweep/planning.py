"""From the flags of `headrace sweep` to its plan, and the folder that holds it."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...core.credentials import SECRETS, hide, mask
from ...core.errors import ConfigError
from ...core.files import PARTIAL, locked, write_whole
from ...core.settings import Raw
from ...core.yaml_text import parse_yaml
from ...runs.sweeps import SWEEP, SweepPlan, read_plan
from .runner import BASE

_MOST_RUNS = 10_000
_USUAL_SEEDS = 3
_USUAL_TRIALS = 20


def make_plan(
    folder: Path,
    settings: Raw,
    seeds: int | None,
    grid: Sequence[str],
    search: Sequence[str],
    trials: int | None,
) -> SweepPlan:
    """What is left out is as the folder's earlier sweep had it. Only seeds and values may grow."""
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
    if not 0 < plan.seeds * (plan.trials or math.prod(map(len, lists.values()))) <= _MOST_RUNS:
        raise ConfigError(f"A sweep has 1 to {_MOST_RUNS:,} runs. Change --grid or --seeds.")
    if earlier and _kind(earlier) != _kind(plan):
        raise ConfigError(
            f"{folder} holds a sweep with other settings or keys. Give the same, or another --out."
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
            write_whole(folder / SWEEP, json.dumps(hidden, indent=2) + "\n")
            write_whole(folder / BASE, json.dumps(hidden["settings"], indent=2) + "\n")
        except OSError as error:
            why = "it is in use" if isinstance(error, BlockingIOError) else error.strerror
            raise ConfigError(f"Cannot write to {folder}: {why}. Change --out.") from None
        yield
