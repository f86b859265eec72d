"""Spreads environments over subprocesses, each replaced if it dies.

A step's rows are those of the subprocesses that have answered. `worker.py` is their program.
"""

import contextlib
import dataclasses
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ..core.child import Child, Patience
from ..core.codec import Array
from ..core.errors import ConfigError, HeadraceError
from ..core.spaces import SECONDS_TO_BUILD, Spaces
from ..core.stopping import POLL_SECONDS
from . import sentry
from .copies import EnvRequest
from .failures import FAIR_STEPS, Failure, FailureCounter, Report
from .names import derive_seed
from .rows import NO_IDS, Arrays, Environments, Episode, Outcomes, Rows, Step, concatenate, select

Waiting = Literal["all", "first", "half"]
"""Which subprocesses a step waits for.

all    Every one, so that timing decides nothing.
first  The first, and then the others for as long as choosing the last actions took.
half   Half of them, so that the other half steps while the policy chooses.
"""

_PROGRAM = "headrace.envs.worker"
_SECONDS_TO_CLOSE = 1.0


class _Lost(Exception):
    """A subprocess has died or hung. The message says how."""


class _Process:
    """A subprocess that answers requests. Its own watchdog ends a hang in the environment."""

    def __init__(self, request: EnvRequest) -> None:
        self._timeout = request.config.timeout_seconds
        patience = Patience(self._timeout + 2 * SECONDS_TO_BUILD, self._timeout)
        self.child = Child("environment", _PROGRAM, patience=patience)
        self.child.send(request)

    def check(self) -> None:
        if why := self.child.why_lost():
            has_hung = self.child.status in (None, sentry.END)
            self.child.kill()
            hung = f"hung for over {self._timeout:g} s (env.timeout_seconds)"
            raise _Lost(hung if has_hung else why)

    def answer(self, report: Report) -> Any:
        """Waits for the next answer, and raises it if it is an error."""
        while not self.child.has_message():
            self.check()
            Child.wait_for_any([self.child])
        result, failures = next(self.child.messages())
        for failure in failures:
            report(failure)
        if isinstance(result, HeadraceError):
            raise result
        return result


class _Worker:
    """Some of the copies, and the subprocess that has them at present."""

    def __init__(self, request: EnvRequest) -> None:
        self.request = request
        self.process = _Process(request)
        self.actions: list[tuple[str, Array, Arrays]] = []
        self.steps = 0

    def restart(self) -> None:
        seed = derive_seed(self.request.seed, 0, 1)
        self.request = dataclasses.replace(self.request, seed=seed, is_replacement=True)
        self.process = _Process(self.request)
        self.actions = []
        self.steps = 0


class Workers(Environments):
    def __init__(
        self, request: EnvRequest, processes: int, waiting: Waiting, report: Report
    ) -> None:
        self._waiting = waiting
        self._report = report
        self._failure_counter = FailureCounter(request.config.id, report)
        self._workers: list[_Worker] = []
        with contextlib.ExitStack() as unless_ready:
            unless_ready.callback(self.close)
            for share in np.array_split(request.copies, min(processes, len(request.copies))):
                copies = range(share[0], share[-1] + 1)
                rendering = request.rendering and not copies.start
                own = dataclasses.replace(request, copies=copies, rendering=rendering)
                self._workers.append(_Worker(own))
            self.spaces, *others = map(self._await_start, self._workers)
            self.copies = self._renumber([self.spaces, *others])
            for spaces in others:
                if found := self.spaces.difference(spaces, "in one", "in another"):
                    name = request.config.id
                    raise ConfigError(f"The spaces of {name} differ between copies: {found}.")
            unless_ready.pop_all()
        self._busy = list(self._workers)
        """The workers that owe a step, the longest first."""
        self._awaits_outcome = {
            policy: np.zeros(self.copies * self.spaces.rows_in_a_copy(policy), np.bool_)
            for policy in self.spaces.policy_names
        }
        self._answered_at = self._checked_at = time.monotonic()

    def send(self, policy: str, ids: Array, actions: Arrays) -> None:
        self._awaits_outcome[policy][ids] = True
        for worker in self._workers:
            own = self._ids_of(worker, policy)
            if (are_own := (ids >= own.start) & (ids < own.stop)).any():
                worker.actions.append((policy, ids[are_own] - own.start, select(actions, are_own)))

    def receive(self) -> Step:
        acting_seconds = time.monotonic() - self._answered_at
        for worker in self._workers:
            if worker.actions:
                worker.process.child.send(("step", worker.actions))
                worker.actions = []
                self._busy.append(worker)
        ready = self._wait(acting_seconds)
        self._busy = [worker for worker in self._busy if worker not in ready]
        steps = [self._take_step(worker) for worker in self._workers if worker in ready]
        self._answered_at = time.monotonic()
        return _join(steps)

    def unfinished(self) -> list[Episode]:
        return [
            episode._replace(copy=worker.request.copies[episode.copy])
            for worker in self._workers
            for episode in self._call(worker, "unfinished")
        ]

    def render(self) -> Array:
        return np.asarray(self._call(self._workers[0], "render"))

    def close(self) -> None:
        for worker in self._workers:
            worker.process.child.send(None)
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for worker in self._workers:
            worker.process.child.kill(after_seconds=deadline - time.monotonic())

    def _renumber(self, spaces: Sequence[Spaces]) -> int:
        """Numbers the copies that the workers really built, and returns how many there are."""
        first = 0
        for worker, own in zip(self._workers, spaces, strict=True):
            copies = range(first, first + (own.batched_copies or len(worker.request.copies)))
            worker.request = dataclasses.replace(worker.request, copies=copies)
            first = copies.stop
        return first

    def _call(self, worker: _Worker, method: str) -> Any:
        """Calls a method of a worker's environments. The worker must not owe a step."""
        worker.process.child.send((method,))
        try:
            return worker.process.answer(self._report)
        except _Lost as lost:
            raise HeadraceError(f"In `{method}`, an environment's process {lost}.") from None

    def _ids_of(self, worker: _Worker, policy: str) -> range:
        agents = self.spaces.rows_in_a_copy(policy)
        return range(worker.request.copies.start * agents, worker.request.copies.stop * agents)

    def _wait(self, acting_seconds: float) -> list[_Worker]:
        """Returns workers that have answered or are lost: as many as `Waiting` says."""
        most = max(1, len(self._workers) // 2) if self._waiting == "half" else len(self._busy)
        ready: list[_Worker] = []
        deadline = np.inf
        while True:
            now = time.monotonic()
            if checks := now - self._checked_at >= POLL_SECONDS:
                self._checked_at = now
            for worker in (each for each in self._busy if each not in ready):
                child = worker.process.child
                if child.has_message() or (checks and child.why_lost()):
                    ready.append(worker)
            if ready and self._waiting == "first":
                deadline = min(deadline, now + acting_seconds)
            if len(ready) >= most or now >= deadline:
                return ready[:most]
            silent = (worker.process.child for worker in self._busy if worker not in ready)
            Child.wait_for_any(silent, min(POLL_SECONDS, deadline - now))

    def _take_step(self, worker: _Worker) -> Step:
        """Returns a worker's step, with the ids and numbers that its copies have among all."""
        copies = worker.request.copies
        try:
            step: Step = worker.process.answer(self._report)
        except _Lost as lost:
            return self._replace(worker, lost)
        worker.steps += 1
        if step.episodes or worker.steps == FAIR_STEPS:
            self._failure_counter.clear()
        rows = {}
        for policy, (ids, observations, outcomes) in step.rows.items():
            first = self._ids_of(worker, policy).start
            last = {first + row: seen for row, seen in outcomes.last_observations.items()}
            outcomes = outcomes._replace(ids=first + outcomes.ids, last_observations=last)
            self._awaits_outcome[policy][outcomes.ids] = False
            rows[policy] = Rows(first + ids, observations, outcomes)
        episodes = [episode._replace(copy=copies[episode.copy]) for episode in step.episodes]
        return Step(rows, episodes, [copies[copy] for copy in step.failed])

    def _replace(self, worker: _Worker, lost: _Lost) -> Step:
        """Starts another process, and returns a step that truncates the lost one's episodes."""
        self._restart(worker, lost)
        self._await_start(worker)
        self._busy.append(worker)
        rows = {}
        for policy, awaits in self._awaits_outcome.items():
            own = np.array(self._ids_of(worker, policy))
            rows[policy] = Rows(NO_IDS, {}, Outcomes.of_failure(own[awaits[own]]))
            awaits[own] = False
        return Step(rows, failed=worker.request.copies)

    def _restart(self, worker: _Worker, lost: _Lost) -> None:
        self._failure_counter.add(worker, Failure(f"process {lost}", f"Its process {lost}"))
        worker.restart()

    def _await_start(self, worker: _Worker) -> Spaces:
        while True:
            try:
                spaces: Spaces = worker.process.answer(self._report)
            except _Lost as lost:
                self._restart(worker, lost)
            else:
                return spaces


def _join(steps: Sequence[Step]) -> Step:
    if len(steps) == 1:
        return steps[0]
    by_policy = defaultdict(list)
    for step in steps:
        for policy, rows in step.rows.items():
            by_policy[policy].append(rows)
    return Step(
        {policy: _join_rows(parts) for policy, parts in by_policy.items()},
        [episode for step in steps for episode in step.episodes],
        [copy for step in steps for copy in step.failed],
    )


def _join_rows(parts: Sequence[Rows]) -> Rows:
    each = [part.outcomes for part in parts]
    columns = [
        (o.ids, o.rewards, o.terminated, o.truncated, o.points, o.is_game_over) for o in each
    ]
    ids, rewards, terminated, truncated, points, is_over = map(
        np.concatenate, zip(*columns, strict=True)
    )
    last = {row: seen for outcomes in each for row, seen in outcomes.last_observations.items()}
    outcomes = Outcomes(ids, rewards, terminated, truncated, last, points, terminated & ~is_over)
    observations = concatenate([part.observations for part in parts])
    return Rows(np.concatenate([part.ids for part in parts]), observations, outcomes)
