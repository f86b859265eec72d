"""Runs `headrace train`: starts replay, ranks and actors on loopback, and sees that all end."""

import contextlib
import dataclasses
import os
import secrets
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..agents.spec import actor_modules, policy_modules
from ..core.child import Child, Patience
from ..core.errors import ConfigError, HeadraceError
from ..core.files import write_atomically
from ..core.spaces import SECONDS_TO_BUILD
from ..core.stopping import Ending, note_progress
from ..core.system import loopback_interface
from ..core.vitals import Reading
from ..experiment.config import Experiment
from ..experiment.job import Job
from ..learner.placement import Placement
from ..runs.folder import CONFIG, SNAPSHOTS, Live, advertising_server, write_summary
from ..runs.progress import Summary
from .commands import events_of, start_command
from .display import Display, describe_end, say
from .inspector import ActorOrder, Inspector
from .process import END, READINGS_VARIABLE, Failure, Process

# Together these keep the end of a run within 10 s of its cause, unless a child is still saving.
_LEARNER_SECONDS = 7.0
_REPLAY_SECONDS = 1.5
_ACTOR_SECONDS = 3.0
_HURRIED_SECONDS = 1.5
_POLL_SECONDS = 0.05
_STOPPED_SECONDS = 20.0
"""A stateless child that a signal has stopped for this long is replaced."""
_INFERENCE_SECONDS = 60.0
_INFERENCE = "inference server"
_MAX_DEATHS_PER_PROCESS = 3
"""The run fails once a role has this many deaths per process with no update between them."""


def child_variables(has_endpoint: bool) -> dict[str, str]:
    """Returns the environment variables for all children of a new run."""
    variables = {"HEADRACE_TOKEN": secrets.token_hex(16)}  # this keeps other users out
    return variables | {READINGS_VARIABLE: "yes"} if has_endpoint else variables


class Launcher:
    """The launcher supervises the processes of one run, and replaces only the stateless ones."""

    def __init__(
        self,
        experiment: Experiment,
        job: Job,
        process: Process,
        variables: Mapping[str, str],
        inspector: Inspector,
        simulator_address: str = "",
    ) -> None:
        """Takes the result of `child_variables`, and the inspector that was given the same.

        With `env.id: remote`, the actors listen at `simulator_address`.
        """
        self._simulator_address = simulator_address
        self._inspector = inspector
        self._experiment = experiment
        self._job = job
        self._stop = process.stop
        self._process = process
        self._stack = contextlib.ExitStack()
        self._display = Display(experiment.title, job.horizon)
        self._snapshot_dir = experiment.replay.snapshot_dir
        if job.spec.plan.is_replayed:  # the buffer is part of what a resume needs
            self._snapshot_dir = self._snapshot_dir or job.folder / SNAPSHOTS
        self._servers: list[Child] = []
        self._ranks: list[Child] = []
        self._actors: list[Child] = []
        self._inference: list[Child] = []
        self._finished: set[Child] = set()
        self._readings: dict[Child, list[Reading]] = {}
        self._saving: dict[Child, tuple[float, str]] = {}
        """Each entry holds when a child last said that it is still saving, and what it saves."""
        self._address = ""
        self._inference_address = ""
        self._summary: Summary | None = None
        self._failure: HeadraceError | None = None
        self._steps = 0
        self._deaths: Counter[str] = Counter()
        self._has_begun = False
        self._has_asked_to_end = False
        self._should_pause = False
        self._shown_once: set[str] = set()
        self._variables = dict(variables)
        if READINGS_VARIABLE in variables:
            process.vitals.read = self._all_readings

    @property
    def _children(self) -> list[Child]:
        return [*self._ranks, *self._actors, *self._inference, *self._servers]

    def run(self) -> Summary | None:
        """Returns the run's summary, or None if it was stopped before training began."""
        with self._stack, self._display, tempfile.TemporaryDirectory(prefix="headrace-") as scratch:
            if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
                signal.signal(signal.SIGTSTP, self._note_ctrl_z)
            try:
                self._supervise(Path(scratch))
            finally:
                self._shut_down()
        if self._summary:
            self._summary = self._report_end(self._summary)
        elif not self._failure:
            say(f"Run ended: {self._stop.reason}, before training began.")
        if self._failure:
            raise self._failure
        return self._summary

    def _report_end(self, summary: Summary) -> Summary:
        """Prints the summary with the launcher's own reason, as the learner only sees SIGTERM."""
        if self._failure or summary.outcome == "interrupted":
            ending = Ending.failed(self._failure) if self._failure else self._stop.reason
            if ending != summary.reason:
                summary = dataclasses.replace(summary, reason=ending, outcome=ending.outcome)
                write_summary(self._job.folder, summary)
        shown = dataclasses.replace(summary, reason="a failure") if self._failure else summary
        say(describe_end(shown, self._job.folder))
        return summary

    # Starting

    def _supervise(self, scratch: Path) -> None:
        if not self._can_use_inspected_simulator():
            self._inspector.close()
        # Rank 0 writes the run's own config.yaml, once nothing can refuse the settings any more.
        config = str(scratch / CONFIG)
        write_atomically(Path(config), self._experiment.to_yaml())
        stateful = Patience(self._job.learner.timeout_seconds + SECONDS_TO_BUILD)
        flags = ["--listen=127.0.0.1:0"]
        if self._snapshot_dir:
            flags.append(f"--snapshot-dir={self._snapshot_dir}")
        arguments = ["replay", config, *flags]
        self._servers.append(
            start_command("replay server", arguments, self._variables, stateful, objects=None)
        )
        self._watch(until=lambda: bool(self._address))
        if self._stop:
            return
        flags = [f"--replay={self._address}", f"--out={self._job.folder}"]
        if self._job.resume:
            flags.append("--resume")
        # Ranks meet in a file and talk over loopback, so nothing listens beyond this machine.
        loopback = loopback_interface()
        interfaces = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        count = self._job.learner.count
        for rank in range(count):
            place = Placement(rank, count, rank, count, f"file://{scratch / 'rendezvous'}")
            name = f"learner (rank {rank})" if count > 1 else "learner"
            variables = place.to_variables() | interfaces
            self._ranks.append(self._start(name, stateful, "learner", config, *flags, **variables))
        for child in self._ranks:  # so that no rank builds the environment again
            child.send(self._job.spec.spaces)
        if self._job.spec.actor.inference == "central":
            self._inference.append(self._start_inference())
            self._watch(until=lambda: bool(self._inference_address))
        if self._stop:
            return
        for _ in range(self._experiment.actor.count):
            self._actors.append(self._start_actor())
        self._watch(until=lambda: False)

    def _can_use_inspected_simulator(self) -> bool:
        spec = self._job.spec
        # Under a fixed lag, chance must not decide which of several actors has that simulator.
        is_one_of_several = spec.lockstep and spec.actor.count > 1
        return not (spec.dataset or spec.actor.processes(spec.env) or is_one_of_several)

    def _start(self, name: str, patience: Patience, *arguments: str, **variables: str) -> Child:
        return start_command(name, arguments, self._variables | variables, patience)

    def _start_actor(self) -> Child:
        spec = self._job.spec
        patience = Patience(spec.env.timeout_seconds + SECONDS_TO_BUILD, _STOPPED_SECONDS)
        flags = [f"--replay={self._address}"]
        if dataset := self._experiment.dataset:
            return self._start("feeder", patience, "feed", *flags, "--", dataset.path)
        modules = sorted(actor_modules(spec))
        order = ActorOrder(self._address, modules, self._inference_address or None)
        if first := self._inspector.take_actor(order):
            first.patience = patience
            return first
        flags += [f"--allow-import={module}" for module in modules]
        if self._inference:
            flags.append(f"--inference={self._inference_address}")
        if self._simulator_address:
            flags.append(f"--listen={self._simulator_address}")
            flags += ["--share-port"] if spec.actor.count > 1 else []
        return self._start("actor", patience, "actor", *flags)

    def _start_inference(self) -> Child:
        """Starts the inference server. A replacement takes the address that the actors know."""
        flags = [f"--allow-import={module}" for module in sorted(policy_modules(self._job.spec))]
        flags += [f"--replay={self._address}"]
        flags += [f"--listen={self._inference_address or '127.0.0.1:0'}"]
        patience = Patience(_INFERENCE_SECONDS, _STOPPED_SECONDS)
        return self._start(_INFERENCE, patience, "inference", *flags)

    # Watching

    def _watch(self, until: Callable[[], bool]) -> None:
        while not self._stop and not until():
            self._listen(_POLL_SECONDS)
            if self._stop.is_finish_requested and self._ranks and not self._has_asked_to_end:
                self._has_asked_to_end = True
                self._ranks[0].send(END)
            for child in (*self._servers, *self._ranks):
                # The other ranks end when rank 0 does, and may be quicker.
                is_done = child.status == 0 and child in self._ranks[1:]
                if not is_done and (why := child.why_lost()):
                    self._listen(0)
                    if not self._stop:
                        self._fail(f"{child.name} {why}")
            self._replace_lost(self._actors, self._start_actor)
            self._replace_lost(self._inference, self._start_inference)

    def _replace_lost(self, group: list[Child], start: Callable[[], Child]) -> None:
        """Replaces each stateless child that has died or frozen.

        A child that reported an expected error has already ended the run, since a replacement would
        fail in the same way.
        """
        for index, child in enumerate(group):
            if child in self._finished or not (why := child.why_lost()):
                continue
            child.kill()
            self._listen(0)
            self._readings.pop(child, None)
            self._deaths[child.name] += 1
            deaths = self._deaths[child.name]
            if deaths >= _MAX_DEATHS_PER_PROCESS * len(group):
                self._fail(f"{child.name}s keep dying: the last of {deaths} {why}")
            if not self._stop:
                say(f"One {child.name} {why}. Starting another.", error=True)
                group[index] = start()

    def _listen(self, seconds: float) -> None:
        Child.wait_for_any(self._children, seconds)
        for child in self._children:
            for kind, value in events_of(child):
                self._handle(child, kind, value)
        if self._should_pause:
            self._pause()

    def _handle(self, child: Child, kind: str, value: Any) -> None:
        match kind:
            case "listening" if child.name == _INFERENCE:
                self._inference_address = value
            case "listening" if child in self._actors:
                self._say_once(kind, f"Listening for simulators on {value}")
            case "listening":
                self._address = value
            case "logging":
                self._process.vitals.is_ready = True
                live = Live(self._address, self._variables["HEADRACE_TOKEN"])
                self._stack.enter_context(advertising_server(self._job.folder, live))
                self._process.tell_parent(kind, value)
            case "readings":
                self._readings[child] = value
            case "progress":
                self._has_begun = True
                if value.steps != self._steps:
                    self._steps = value.steps
                    self._deaths.clear()
                self._display.show(value)
                self._process.tell_parent(kind, value)
            case "ended":
                self._summary = value
                self._stop.request(value.reason)
            case "saving":
                self._saving[child] = (time.monotonic(), value)
            case "finished":
                self._finished.add(child)
            case "failed":
                self._handle_failure(child, value)
            case "once":
                self._say_once(*value)
            case "output":
                say(value, error=True)

    def _handle_failure(self, child: Child, failure: Failure) -> None:
        if failure.crashed_at and child in (*self._actors, *self._inference):
            self._say_once(failure.crashed_at, failure.message.strip())
        else:
            self._fail(f"{child.name} failed: {failure.message}", failure.status)

    def _note_ctrl_z(self, *_: object) -> None:
        self._should_pause = True

    def _pause(self) -> None:
        """Passes Ctrl-Z on to the children, which are in sessions of their own."""
        self._should_pause = False
        children = [*self._actors, *self._inference, *self._ranks, *self._servers]
        for child in children:
            child.signal_group(signal.SIGSTOP)
        with self._display.paused():
            os.kill(os.getpid(), signal.SIGSTOP)
        for child in reversed(children):
            child.signal_group(signal.SIGCONT)

    def _all_readings(self) -> Iterator[Reading]:
        """Yields all children's metrics, each with a label that numbers it within its role."""
        for group in (self._servers, self._ranks, self._actors, self._inference):
            for index, child in enumerate(group):
                for reading in self._readings.get(child, ()):
                    yield reading._replace(labels={**reading.labels, "process": str(index)})

    def _say_once(self, key: str, text: str) -> None:
        if key not in self._shown_once:
            self._shown_once.add(key)
            say(text, error=True)

    def _fail(self, what: str, status: int = 1) -> None:
        """Stops the run. Only the first failure is shown, since it causes the others."""
        kind = ConfigError if status == 2 else HeadraceError
        self._failure = self._failure or kind(f"the {what}")
        self._stop.request("a failure")

    # Ending

    @property
    def _has_buffer(self) -> bool:
        return self._has_begun and bool(self._snapshot_dir)

    def _shut_down(self) -> None:
        stateless = [*self._actors, *self._inference]
        learner = self._ranks[:1]  # only rank 0 saves
        try:
            # The ranks go first, or they would see the actors go missing.
            for child in (*self._ranks, *stateless):
                child.terminate()
            started = time.monotonic()
            # Saving the buffer must not wait for the loggers, which close after the summary.
            self._wait_for(learner, _LEARNER_SECONDS, until=lambda: bool(self._summary))
            others = [*self._ranks[1:], *stateless]
            self._wait_for(others, _ACTOR_SECONDS - (time.monotonic() - started))
            for child in self._servers:
                if self._has_begun:
                    child.terminate()
                else:  # it has nothing new, and its last snapshot would change the run folder
                    child.kill()
            self._wait_for(self._servers, _LEARNER_SECONDS if self._has_buffer else _REPLAY_SECONDS)
            self._wait_for(learner, _LEARNER_SECONDS - (time.monotonic() - started))
            savers = learner + self._servers if self._has_buffer else learner
            complaints = [(child, self._why_unfinished(child)) for child in savers]
        finally:
            for child in self._children:
                child.kill()
        self._listen(0)
        for child, complaint in complaints:
            if complaint:
                self._fail(f"{child.name} {complaint}")

    def _why_unfinished(self, child: Child) -> str:
        """Returns how a child that was asked to stop failed to end cleanly, or an empty string."""
        if child.status is not None:
            return child.describe_exit() if child.status and self._has_begun else ""
        what = f", without {self._saving[child][1]}" if child in self._saving else ""
        if self._stop.is_hurried():
            return f"was killed on a second signal{what}"
        return f"did not stop within {_LEARNER_SECONDS:g} s, and was killed{what}"

    def _wait_for(
        self, children: list[Child], seconds: float, until: Callable[[], bool] = lambda: False
    ) -> None:
        """Waits `seconds` for the children to exit, and longer while one says that it is saving."""
        end = time.monotonic() + seconds
        while not (until() or self._stop.is_hurried(_HURRIED_SECONDS)):
            running = [child for child in children if child.status is None]
            heard_at = (self._saving[child][0] for child in running if child in self._saving)
            deadline = max([end, *(when + _LEARNER_SECONDS for when in heard_at)])
            if not running or time.monotonic() > deadline:
                return
            note_progress()
            self._listen(_POLL_SECONDS / 2)
