"""Gymnasium environments spread over subprocesses, each replaced if it dies."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe
from typing import Any

import numpy as np

from ..core.errors import ConfigError, HeadraceError
from ..core.spaces import EnvConfig, Spaces
from . import sentry
from .failures import FAIR_STEPS, Failure, Report, Strikes
from .names import derive_seed
from .vector import Array, Arrays, Step, row_of

_TICK_SECONDS = 0.2
_SECONDS_TO_CLOSE = 1.0


class _Died(Exception):
    pass


class _Worker:
    """A subprocess that steps some environments.

    Started by hand, since `multiprocessing` would import the actor's main module, and torch.
    """

    def __init__(
        self, config: EnvConfig, seeds: list[int], rendering: bool, report: Report
    ) -> None:
        self._config = config
        self._seeds = seeds
        self._rendering = rendering
        self._report = report
        self.count = len(seeds)
        self.observations: Arrays = {}
        self.launch(None)

    def launch(self, spaces: Spaces | None) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pu", "-m", f"{__package__}.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # out of Ctrl-C's reach, and its own children end with it
            )
        self.send((self._config, self._seeds, self._rendering, spaces))
        self._seeds = [derive_seed(seed, 0, 1) for seed in self._seeds]
        self.steps = 0

    def send(self, request: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` will find out
            self._connection.send(request)

    def receive(self) -> Any:
        """Waits for the worker's answer.

        The worker's own watchdog ends a hang, unless the worker has been suspended.
        """
        suspended = 0.0
        try:
            while not self._connection.poll(_TICK_SECONDS):
                suspended = suspended + _TICK_SECONDS if sentry.is_suspended(self.pid) else 0
                if suspended > self._config.timeout_seconds or self._process.poll() is not None:
                    raise EOFError
            result, failures = self._connection.recv()
        except (EOFError, OSError):
            raise _Died(self._cause_of_death(bool(suspended))) from None
        for failure in failures:
            self._report(failure)
        if isinstance(result, HeadraceError):
            raise result
        return result

    @property
    def pid(self) -> int:
        return self._process.pid

    def _cause_of_death(self, suspended: bool) -> str:
        status = self.end(0 if suspended else _SECONDS_TO_CLOSE)
        if suspended or status == sentry.END:
            return f"hung for over {self._config.timeout_seconds:g} s (env.timeout_seconds)"
        return (
            f"died: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
        )

    def end(self, patience: float) -> int:
        if not self._connection.closed:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
            # macOS refuses to signal a group of zombies.
            gone = contextlib.suppress(ProcessLookupError, PermissionError)
            with self._process, self._connection, gone:
                os.killpg(self.pid, signal.SIGKILL)
        return self._process.returncode


class ParallelEnvs:
    def __init__(
        self, config: EnvConfig, seeds: list[int], rendering: bool, report: Report
    ) -> None:
        self._strikes = Strikes(config.id, report)
        shares = np.array_split(np.arange(len(seeds)), min(config.processes, len(seeds)))
        self._rows = [slice(int(share[0]), int(share[-1]) + 1) for share in shares]
        self._workers: list[_Worker] = []
        with contextlib.ExitStack() as unless_ready:
            unless_ready.callback(self.close)
            for rows in self._rows:
                self._workers.append(
                    _Worker(config, seeds[rows], rendering and not rows.start, report)
                )
            self.spaces, *others = [self._await_start(worker, None) for worker in self._workers]
            for spaces in others:
                if found := self.spaces.difference(spaces, "in one", "in another"):
                    raise ConfigError(f"The spaces of {config.id} differ between copies: {found}.")
            unless_ready.pop_all()

    def reset(self) -> Arrays:
        for worker in self._workers:
            worker.send(("reset",))
        for worker in self._workers:
            try:
                worker.observations = worker.receive()
            except _Died as death:
                self._replace(worker, death, self.spaces)
                self._await_start(worker, self.spaces)
        return self._observations()

    def step(self, actions: Arrays) -> Step:
        for worker, rows in zip(self._workers, self._rows, strict=True):
            worker.send(("step", {name: actions[name][rows] for name in self.spaces.actions}))
        steps = [self._receive_step(worker) for worker in self._workers]
        placed = [(rows.start, step) for rows, step in zip(self._rows, steps, strict=True)]
        return Step(
            self._observations(),
            np.concatenate([step.rewards for step in steps]),
            np.concatenate([step.terminated for step in steps]),
            np.concatenate([step.truncated for step in steps]),
            {first + i: last for first, s in placed for i, last in s.final_observations.items()},
            tuple(first + i for first, step in placed for i in step.failed),
            infos={first + i: info for first, step in placed for i, info in step.infos.items()},
        )

    def render(self) -> Array:
        self._workers[0].send(("render",))
        try:
            picture: Array = self._workers[0].receive()
        except _Died as death:
            raise HeadraceError(f"While rendering, an environment's process {death}.") from None
        return picture

    def wrapper_warnings(self) -> list[str]:
        self._workers[0].send(("wrapper_warnings",))
        with contextlib.suppress(_Died):  # training will report that
            return list(self._workers[0].receive())
        return []

    def close(self) -> None:
        for worker in self._workers:
            worker.send(None)
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for worker in self._workers:
            worker.end(deadline - time.monotonic())

    def _observations(self) -> Arrays:
        return {
            name: np.concatenate([worker.observations[name] for worker in self._workers])
            for name in self.spaces.observations
        }

    def _receive_step(self, worker: _Worker) -> Step:
        try:
            step: Step = worker.receive()
        except _Died as death:
            count = worker.count
            finals = {i: row_of(worker.observations, i) for i in range(count)}
            self._replace(worker, death, self.spaces)
            self._await_start(worker, self.spaces)
            rewards = np.zeros(count, np.float32)
            cut = np.ones(count, np.bool_)
            return Step(worker.observations, rewards, ~cut, cut, finals, tuple(finals))
        worker.observations = step.observations
        worker.steps = worker.steps + 1
        finished = step.terminated.any() or len(step.final_observations) > len(step.failed)
        if finished or worker.steps == FAIR_STEPS:
            self._strikes.clear()
        return step

    def _replace(self, worker: _Worker, death: _Died, spaces: Spaces | None) -> None:
        self._strikes.add(worker, Failure(f"process {death}", f"Its process {death}"))
        worker.launch(spaces)

    def _await_start(self, worker: _Worker, spaces: Spaces | None) -> Spaces:
        while True:
            try:
                started: tuple[Spaces, Arrays] = worker.receive()
            except _Died as death:
                self._replace(worker, death, spaces)
            else:
                found, worker.observations = started
                return found
