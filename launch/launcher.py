"""`headrace train`: starts replay, learner ranks and actors on loopback, and sees them all end."""

import asyncio
import contextlib
import dataclasses
import os
import secrets
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..actor.imports import actor_modules, policy_modules
from ..core.errors import ConfigError, HeadraceError
from ..core.files import write_whole
from ..core.stopping import note_progress
from ..core.system import loopback_interface
from ..core.vitals import Reading
from ..experiment.config import Experiment
from ..experiment.job import Job
from ..learner.placement import Placement
from ..runs.folder import CONFIG, SNAPSHOTS, Live, showing_live, write_summary
from ..runs.progress import Progress, Summary
from .child import Child
from .display import Display, describe_end, say
from .parent_watch import READINGS_VARIABLE
from .process import Process

# Together these keep the end of a run within 10 s of its cause, unless a child is still saving.
_LEARNER_SECONDS = 7.0
_REPLAY_SECONDS = 1.5
_ACTOR_SECONDS = 3.0
_HURRIED_SECONDS = 1.5
_POLL_SECONDS = 0.05
_INFERENCE = "inference server"
_DEATHS_FOR_EACH = 3
"""This many with no update between them end the run."""


class Launcher:
    def __init__(
        self, experiment: Experiment, job: Job, process: Process, has_endpoint: bool
    ) -> None:
        self._experiment = experiment
        self._spec = job.spec
        self._folder = job.folder
        self._resume = job.resume
        self._stop = process.stop
        self._process = process
        self._stack = contextlib.ExitStack()
        self._readings: dict[Child, list[Reading]] = {}
        self._display = Display(experiment.title, job.horizon)
        self._role = "feeder" if experiment.dataset else "actor"
        self._snapshots = experiment.replay.snapshot_dir
        if job.spec.plan.is_replayed:  # the buffer is part of what a resume needs
            self._snapshots = self._snapshots or job.folder / SNAPSHOTS
        self._servers: list[Child] = []
        self._ranks: list[Child] = []
        self._actors: list[Child] = []
        self._inference: list[Child] = []
        self._finished: set[Child] = set()
        self._saving: dict[Child, tuple[float, str]] = {}
        """When each child last said that it is still saving, and what."""
        self._address = ""
        self._inference_address = ""
        self._summary: Summary | None = None
        self._failure: HeadraceError | None = None
        self._steps = 0
        self._deaths: Counter[str] = Counter()
        self._has_begun = False
        self._shown_once: set[str] = set()
        self._variables = {"HEADRACE_TOKEN": secrets.token_hex(16)}  # it keeps other users out
        if has_endpoint:
            self._variables[READINGS_VARIABLE] = "yes"
            process.vitals.read = self._all_readings

    async def run(self) -> Summary | None:
        with self._stack, self._display, tempfile.TemporaryDirectory(prefix="headrace-") as scratch:
            if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(signal.SIGTSTP, self._pause)
            try:
                await self._supervise(Path(scratch))
            finally:
                await self._wind_down()
        summary = self._summary
        if summary:
            reason = str(self._failure).partition(":")[0] if self._failure else self._stop.reason
            recorded = f"failed: {self._failure}" if self._failure else reason
            if recorded != summary.reason:  # the learner has written its own
                write_summary(self._folder, dataclasses.replace(summary, reason=recorded))
            summary = dataclasses.replace(summary, reason=reason)
            say(describe_end(summary, self._folder))
        elif not self._failure:
            say(f"Run ended: {self._stop.reason}, before training began.")
        if self._failure:
            raise self._failure
        return summary

    def _pause(self) -> None:
        """Passes Ctrl-Z on to the children, which are in sessions of their own."""
        children = (*self._actors, *self._inference, *self._ranks, *self._servers)
        for child in children:
            child.signal_group(signal.SIGSTOP)
        with self._display.paused():
            os.kill(os.getpid(), signal.SIGSTOP)
        for child in reversed(children):
            child.signal_group(signal.SIGCONT)

    def _start(self, name: str, *arguments: str, **variables: str) -> Child:
        return Child(name, arguments, self._variables | variables, self._hear)

    def _start_actor(self) -> Child:
        if dataset := self._experiment.dataset:
            return self._start("feeder", "feed", f"--replay={self._address}", "--", dataset.path)
        flags = [f"--allow-import={module}" for module in sorted(actor_modules(self._spec))]
        flags += [f"--inference={self._inference_address}"] * bool(self._inference)
        return self._start("actor", "actor", f"--replay={self._address}", *flags)

    def _start_inference(self) -> Child:
        """A later one listens where the first did, so that actors find it."""
        flags = [f"--allow-import={module}" for module in sorted(policy_modules(self._spec))]
        flags += [f"--listen={self._inference_address or '127.0.0.1:0'}"]
        return self._start(_INFERENCE, "inference", f"--replay={self._address}", *flags)

    async def _supervise(self, scratch: Path) -> None:
        # The run's own is written by rank 0, once nothing can refuse the settings any more.
        config = str(scratch / CONFIG)
        write_whole(Path(config), self._experiment.to_yaml())
        rendezvous = scratch / "rendezvous"
        count = self._experiment.learner.count
        flags = [
            "--listen=127.0.0.1:0",
            *[f"--snapshot-dir={self._snapshots}"] * bool(self._snapshots),
        ]
        self._servers.append(self._start("replay server", "replay", config, *flags))
        await self._watch(until=lambda: bool(self._address))
        if self._stop:
            return
        flags = [f"--replay={self._address}", f"--out={self._folder}", *["--resume"] * self._resume]
        # Ranks meet in a file and talk over loopback, so nothing listens beyond this machine.
        loopback = loopback_interface()
        interfaces = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        for rank in range(count):
            place = Placement(rank, count, rank, count, f"file://{rendezvous}").to_variables()
            name = f"learner (rank {rank})" if count > 1 else "learner"
            self._ranks.append(self._start(name, "learner", config, *flags, **place, **interfaces))
        if self._spec.actor.inference == "central":
            self._inference.append(self._start_inference())
            await self._watch(until=lambda: bool(self._inference_address))
        for _ in range(0 if self._stop else self._experiment.actor.count):
            self._actors.append(self._start_actor())
        await self._watch(until=lambda: False)

    async def _watch(self, until: Callable[[], bool]) -> None:
        while not self._stop and not until():
            await asyncio.sleep(_POLL_SECONDS)
            if self._stop.is_end_wished and self._ranks:
                self._ranks[0].ask_to_end()
            # The other ranks end when rank 0 does, and may be quicker.
            for child in (*self._servers, *self._ranks):
                if child.status or (child.status == 0 and child not in self._ranks[1:]):
                    await child.drain()
                    if not self._stop:
                        self._fail(f"{child.name} {child.describe_exit()}")
            for group, start in (
                (self._actors, self._start_actor),
                (self._inference, self._start_inference),
            ):
                for place, child in enumerate(group):
                    if child.status is not None and child not in self._finished:
                        await self._replace(group, place, start)

    async def _replace(self, group: list[Child], place: int, start: Callable[[], Child]) -> None:
        """Starts another in the place of a dead child that holds no state.

        One whose error explains itself has ended the run: another would do the same.
        """
        dead = group[place]
        dead.kill()
        await dead.drain()
        self._readings.pop(dead, None)
        if dead in self._finished:
            return
        self._deaths[dead.name] += 1
        if (deaths := self._deaths[dead.name]) >= _DEATHS_FOR_EACH * len(group):
            self._fail(f"{dead.name}s keep dying: the last of {deaths} {dead.describe_exit()}")
        if not self._stop:
            say(f"One {dead.name} {dead.describe_exit()}. Starting another.", error=True)
            group[place] = start()

    def _hear(self, child: Child, kind: str, value: Any) -> None:
        match kind:
            case "listening" if child.name == _INFERENCE:
                self._inference_address = value
            case "listening":
                self._address = value
            case "logging":
                self._process.vitals.is_ready = True
                live = Live(self._address, self._variables["HEADRACE_TOKEN"])
                self._stack.enter_context(showing_live(self._folder, live))
                self._pass_up(kind, value)
            case "readings":
                self._readings[child] = [Reading(*each) for each in value]
            case "progress":
                self._has_begun = True
                if value["steps"] != self._steps:
                    self._steps = value["steps"]
                    self._deaths.clear()
                self._display.show(Progress(**value))
                self._pass_up(kind, value)
            case "ended":
                self._summary = Summary(**value)
                self._stop.request(self._summary.reason)
            case "saving":
                self._saving[child] = (time.monotonic(), value)
            case "finished":
                self._finished.add(child)
            case "failed" if value["is_crash"] and child.name in (self._role, _INFERENCE):
                place = value["message"].rpartition("  File ")[2].partition("\n")[0]
                self._say_once(place, value["message"].strip())
            case "failed":
                self._fail(f"{child.name} failed: {value['message']}", value["status"])
            case "once":
                self._say_once(**value)
            case "output":
                say(value, error=True)

    def _pass_up(self, kind: str, value: Any) -> None:
        """To the sweep, or the Python call, that started this run."""
        if self._process.parent:
            self._process.parent.send(kind, value)

    def _all_readings(self) -> Iterator[Reading]:
        """Those of all children, each with a label that tells it from others of its role."""
        for group in (self._servers, self._ranks, self._actors, self._inference):
            for place, child in enumerate(group):
                for reading in self._readings.get(child, ()):
                    yield reading._replace(labels={**reading.labels, "process": str(place)})

    def _say_once(self, key: str, text: str) -> None:
        if key not in self._shown_once:
            self._shown_once.add(key)
            say(text, error=True)

    def _fail(self, what: str, status: int = 1) -> None:
        """Stops the run. Only the first failure is shown, since it causes the others."""
        kind = ConfigError if status == 2 else HeadraceError
        self._failure = self._failure or kind(f"the {what}")
        self._stop.request("a failure")

    async def _wind_down(self) -> None:
        stateless = [*self._actors, *self._inference]
        children = [*self._ranks, *stateless, *self._servers]
        learner = self._ranks[:1]  # the one that saves
        try:
            for child in (*self._ranks, *stateless):  # ranks first, or they would miss actors
                child.terminate()
            started = time.monotonic()
            # The buffer must not wait for the loggers, which the learner sees to after its summary.
            await self._wait_for(learner, _LEARNER_SECONDS, until=lambda: bool(self._summary))
            others = [*self._ranks[1:], *stateless]
            await self._wait_for(others, _ACTOR_SECONDS - (time.monotonic() - started))
            for child in self._servers:
                if self._has_begun:
                    child.terminate()
                else:  # it has nothing new, and its last snapshot would change the run folder
                    child.kill()
            replay_seconds = _LEARNER_SECONDS if self._has_buffer else _REPLAY_SECONDS
            await self._wait_for(self._servers, replay_seconds)
            await self._wait_for(learner, _LEARNER_SECONDS - (time.monotonic() - started))
            unfinished = {child: self._why_unfinished(child) for child in children}
        finally:
            for child in children:
                child.kill()
        await asyncio.gather(*(child.drain() for child in children))
        for child in (*learner, *self._servers * self._has_buffer):
            if unfinished[child]:
                self._fail(f"{child.name} {unfinished[child]}")

    @property
    def _has_buffer(self) -> bool:
        return self._has_begun and bool(self._snapshots)

    def _why_unfinished(self, child: Child) -> str:
        """Says how a child that was asked to stop failed to end in order, if it did."""
        if child.status is not None:
            return child.describe_exit() if child.status and self._has_begun else ""
        what = f", without {self._saving[child][1]}" if child in self._saving else ""
        if self._stop.is_hurried():
            return f"was killed on a second signal{what}"
        return f"did not stop within {_LEARNER_SECONDS:g} s, and was killed{what}"

    async def _wait_for(
        self, children: list[Child], seconds: float, until: Callable[[], bool] = lambda: False
    ) -> None:
        """Waits `seconds` for them to exit. One that is saving has a deadline of its own."""
        end = time.monotonic() + seconds
        while not (until() or self._stop.is_hurried(_HURRIED_SECONDS)):
            running = [child for child in children if child.status is None]
            heard = (self._saving[child][0] for child in running if child in self._saving)
            if not running or time.monotonic() > max([end, *(t + _LEARNER_SECONDS for t in heard)]):
                return
            note_progress()
            await asyncio.sleep(_POLL_SECONDS / 2)
