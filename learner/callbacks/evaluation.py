"""Evaluates checkpoints in another process, and never waits for it until the run is over."""

import copy
import dataclasses
import logging
import math
from collections import deque
from typing import Any

from ...core.child import Child, Patience
from ...core.errors import HeadraceError
from ...core.spaces import SECONDS_TO_BUILD
from ...core.stopping import POLL_SECONDS, Ending, Stop
from ...runs.checkpoints import path_for
from ...runs.folder import EVALUATIONS, METRICS, append_score, read_rows
from ...runs.progress import INFO_SHARE, UNWRAPPED_RETURN, Counters
from ..state import RankState
from .base import Callback, Metrics
from .checkpoints import Checkpoints
from .metrics import Warnings

log = logging.getLogger(__name__)

_EVALUATOR = "headrace.evaluation.evaluator"
_MAX_WAITING = 16
"""At most this many evaluations may wait, since each keeps a checkpoint on the disk."""
_STOPPED_SECONDS = 30.0
_FAILURE_WARNING = "evaluation_failed"
_OPTIONAL_KEYS = ("wins", "draws", "losses", UNWRAPPED_RETURN)
_RECORDED_KEYS = (
    *("mean_return", "std_return", "mean_length", "episodes", "cut_short", "policies"),
    *("info", "info_share"),
    *_OPTIONAL_KEYS,
)


@dataclasses.dataclass
class _BestSoFar:
    """This class tracks the best evaluation of the current stage, for early stopping."""

    stage: int = 0
    best: float = -math.inf
    evaluations_since: int = 0

    def note(self, stage: int, mean_return: float) -> None:
        if stage != self.stage or mean_return > self.best:
            self.stage = stage
            self.best = mean_return
            self.evaluations_since = 0
        else:
            self.evaluations_since += 1


class Evaluations(Callback):
    def __init__(
        self,
        state: RankState,
        checkpoints: Checkpoints,
        metrics_log: Callback,
        warnings: Warnings,
        stop: Stop,
    ) -> None:
        """Starts the evaluator.

        This callback must come before `metrics_log`, to which it also passes the results that
        arrive after the last update.
        """
        self._warnings = warnings
        self._state = state
        self._config = state.job.evaluation
        self._checkpoints = checkpoints
        self._metrics_log = metrics_log
        self._stop = stop
        self._file = state.job.folder / EVALUATIONS
        self._evaluator = self._start_evaluator()  # now, since it takes seconds to start
        self._waiting: deque[Counters] = deque()
        self._evaluating: Counters | None = None
        self._enqueued_at = 0
        self._period = self._period_now()
        self._last_row: Metrics = {}
        self._has_finished = False
        self._last_error: str | None = None
        self._best = _BestSoFar()
        for row in read_rows(self._file):  # a resumed run has some already
            if row.get("task", 0) == state.counters.task:
                self._best.note(int(row.get("stage", 0)), row.get("mean_return", -math.inf))
            self._enqueued_at = int(row.get("updates", 0))

    def after_update(self, metrics: Metrics) -> None:
        self._last_row = metrics
        if (period := self._period_now()) > self._period:
            self._period = period
            self._enqueue()
        metrics |= self._advance(seconds=0)

    def finish(self) -> None:
        self._has_finished = True

    def close(self, reason: Ending) -> None:
        """Ends the evaluator. A finished run first waits for all results, the last weights' too.

        If those weights could not be evaluated, the run fails, though it is saved as usual.
        """
        try:
            if self._has_finished and self._state.counters.updates:
                self._drain()
        finally:
            self._evaluator.kill()
        if self._has_finished and self._last_error and not self._stop:
            raise HeadraceError(
                f"Training finished, but the last evaluation failed: {self._last_error}\n"
                "The run is saved, and --resume evaluates it again."
            )

    def _start_evaluator(self) -> Child:
        job = self._state.job
        patience = Patience(job.spec.env.timeout_seconds + 2 * SECONDS_TO_BUILD, _STOPPED_SECONDS)
        evaluator = Child("evaluator", _EVALUATOR, patience=patience)
        evaluator.send((job.spec.env, self._config, job.folder.absolute(), job.spec.seed))
        return evaluator

    def _drain(self) -> None:
        if self._enqueued_at != self._state.counters.updates:
            self._enqueue()
        if (count := len(self._waiting) + bool(self._evaluating)) > 1:
            log.info("Waiting for the last %d evaluations. Ctrl-C skips them.", count)
        # A run that was stopped in this wait has nothing else to do when it is resumed.
        last = self._last_row or self._last_stored_row()
        row = {k: v for k, v in last.items() if not k.startswith(("time/", "eval/"))}
        while (self._waiting or self._evaluating) and not self._stop:
            if result := self._advance(POLL_SECONDS):
                self._metrics_log.after_update(row | result)

    def _last_stored_row(self) -> Metrics:
        rows = deque(read_rows(self._state.job.folder / METRICS), maxlen=1)
        return rows[0] if rows else self._state.counters.metrics()

    def _period_now(self) -> int:
        return self._state.counters.steps // (self._config.every_steps or 1)

    def _enqueue(self) -> None:
        counters = self._state.counters
        self._enqueued_at = counters.updates
        if len(self._waiting) == _MAX_WAITING:
            self._waiting.popleft()
            log.warning("Evaluation is behind, and skips a checkpoint. Raise eval.every_steps.")
        self._waiting.append(copy.deepcopy(counters))
        self._pin()
        self._checkpoints.save()

    def _pin(self) -> None:
        held = filter(None, (*self._waiting, self._evaluating))
        folder = self._state.job.folder
        self._checkpoints.pinned = frozenset(path_for(folder, each.steps) for each in held)

    def _advance(self, seconds: float) -> Metrics:
        """Returns a result's metrics if one is in, and starts on the next written checkpoint."""
        result = self._take_result(self._evaluating, seconds) if self._evaluating else {}
        if not self._evaluating and self._waiting:
            if seconds:
                self._checkpoints.wait()
            if self._checkpoints.has_written(self._waiting[0]):
                self._evaluate(self._waiting.popleft())
        return result

    def _evaluate(self, counters: Counters) -> None:
        if self._evaluator.status is not None:
            self._evaluator.kill()
            self._evaluator = self._start_evaluator()
        self._evaluating = counters
        self._evaluator.send(counters.steps)

    def _take_result(self, counters: Counters, seconds: float) -> Metrics:
        Child.wait_for_any([self._evaluator], seconds)
        if why := self._evaluator.why_lost():
            self._evaluator.kill()
            result = {"error": f"its process {why}."}
        elif not (result := next(self._evaluator.messages(), {})):
            return {}
        error = self._last_error = result.get("error")
        failure = f"An evaluation failed, and the run goes on: {error}" if error else None
        self._warnings.note({_FAILURE_WARNING: failure})
        metrics = {} if failure else self._record_result(counters, result)
        self._evaluating = None
        self._pin()
        return metrics

    def _record_result(self, counters: Counters, result: dict[str, Any]) -> Metrics:
        mean = result["mean_return"]
        counters.updates = result["updates"]  # off-policy updates may share a step count
        counters.stage = result["stage"]
        append_score(self._file, counters, {k: v for k, v in result.items() if k in _RECORDED_KEYS})
        log.info("Evaluated step %s: a mean return of %.4g.", f"{counters.steps:,}", mean)
        self._best.note(counters.stage, mean)
        if self._state.job.curriculum.is_last(counters.stage):
            self._end_if_due(mean)
        return {
            "eval/steps": counters.steps,
            "eval/mean_return": mean,
            "eval/std_return": result["std_return"],
            "eval/episode_length": result["mean_length"],
            **{f"eval/info/{name}": value for name, value in result["info"].items()},
            **{f"eval/{INFO_SHARE}{name}": share for name, share in result["info_share"].items()},
            **{f"eval/return/{name}": value for name, value in result.get("policies", {}).items()},
            **{f"eval/{name}": result[name] for name in _OPTIONAL_KEYS if name in result},
        }

    def _end_if_due(self, mean: float) -> None:
        target = self._config.target_return
        patience = self._config.patience
        if target is not None and mean >= target:
            self._state.ask_to_end(f"reached the target of {target:g} in an evaluation")
        elif patience and self._best.evaluations_since >= patience:
            self._state.ask_to_end(f"reached {patience} evaluations with no new best")
