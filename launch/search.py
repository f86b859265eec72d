"""Lets Optuna choose settings, and prune those whose first seed falls behind.

The study lives in memory. A resumed sweep rebuilds it by replaying its earlier runs as trials.
"""

import json
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from ..core.errors import ConfigError
from ..core.settings import Raw, parse_yaml
from ..runs.intervals import iqm
from ..runs.sweeps import read_score
from .sweep_runner import Runner

_CHECKS = 10
_FIRST_CHECK = 3
"""Pruning starts after this many tenths of a run, since good settings often start slowly."""
_TRIALS_BEFORE_PRUNING = 3
_RANDOM_TRIALS = 6
_LOG_RATIO = 10


def parse_range(key: str, text: str) -> BaseDistribution:
    """Returns the distribution for `LOW..HIGH`, or for choices separated by commas."""
    if ".." not in text:
        choices = parse_yaml(f"[{text}]", f"--search {key}")
        if not choices:
            raise ConfigError(f"--search {key} has no values.")
        return CategoricalDistribution([json.dumps(choice) for choice in choices])
    ends = [parse_yaml(end, f"--search {key}") for end in text.split("..", 1)]
    low, high = ends
    if not all(type(end) in (int, float) for end in ends) or not low < high:
        raise ConfigError(f"--search {key} takes LOW..HIGH, as in 1e-4..1e-2, not {text!r}.")
    is_log = low > 0 and high >= _LOG_RATIO * low
    kind = IntDistribution if all(isinstance(end, int) for end in ends) else FloatDistribution
    return kind(low, high, log=is_log)


class Search:
    def __init__(self, ranges: dict[str, str], seeds: range, steps: int | None) -> None:
        """Creates the study. Nothing is pruned if `steps` is None."""
        self._ranges = {key: parse_range(key, text) for key, text in ranges.items()}
        self._seeds = seeds
        self._steps = steps
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS),
            pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, _FIRST_CHECK),
        )
        self._last_stage = 0
        self._running: list[Raw] = []

    def example(self) -> Raw:
        """Returns one sample of the searched settings, without using up a trial."""
        return self._changes(optuna.create_study().ask(self._ranges).params)

    def enqueue_earlier(self, runner: Runner) -> int:
        """Queues the trials that began before a resume, and returns their number."""
        begun = [run.changes for run in runner.runs.values() if run.seed == self._seeds[0]]
        for changes in begun:
            self._study.enqueue_trial({k: self._as_param(k, v) for k, v in changes.items()})
        return len(begun)

    async def run_trial(self, runner: Runner) -> None:
        trial = self._study.ask(self._ranges)
        changes = self._changes(trial.params)
        if changes in self._running:  # it would share a folder
            self._study.tell(trial, state=TrialState.FAIL)
            return
        self._running.append(changes)
        state, scores = await self._run_seeds(runner, trial, changes)
        self._running.remove(changes)
        self._study.tell(trial, float(iqm(scores)) if state == TrialState.COMPLETE else None, state)

    async def _run_seeds(
        self, runner: Runner, trial: optuna.Trial, changes: Raw
    ) -> tuple[TrialState, list[float]]:
        reported = 0

        def should_stop(steps: float, mean_return: float) -> bool:
            nonlocal reported
            check = int(_CHECKS * steps / self._steps) if self._steps else 0
            if scores or not reported < check < _CHECKS:
                return False
            reported = check
            trial.report(mean_return, check)
            return trial.should_prune()

        scores: list[float] = []
        for seed in self._seeds:
            run = await runner.run(changes, seed, should_stop)
            if run.state != "finished" or not (score := read_score(runner.folder / run.name)):
                return TrialState.PRUNED if run.state == "pruned" else TrialState.FAIL, scores
            self._last_stage = max(self._last_stage, score.stage)
            if score.stage < self._last_stage:  # it was scored on an easier task
                return TrialState.FAIL, scores
            scores.append(score.value)
        return TrialState.COMPLETE, scores

    def _changes(self, params: dict[str, Any]) -> Raw:
        """Returns a trial's settings. Three digits are enough, and keep folder names short."""
        values = {k: json.loads(v) if isinstance(v, str) else v for k, v in params.items()}
        return {k: self._rounded(k, values[k]) for k in self._ranges}

    def _rounded(self, key: str, value: Any) -> Any:
        if not isinstance(span := self._ranges[key], FloatDistribution):
            return value
        digits = 3 if span.log or span.high - span.low > abs(value) / 10 else 6
        return min(max(float(f"{value:.{digits}g}"), span.low), span.high)

    def _as_param(self, key: str, value: Any) -> Any:
        is_choice = isinstance(self._ranges[key], CategoricalDistribution)
        return json.dumps(value) if is_choice else value
