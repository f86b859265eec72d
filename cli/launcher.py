"""`headrace train`: starts replay, a learner and actors on loopback, and sees them all end."""

import asyncio
import dataclasses
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..core.stopping import Stop
from ..envs.names import user_module
from ..learner.progress import Progress, Summary
from ..learner.run_folder import CONFIG, write_summary
from .child import Child
from .display import Display, describe_end, say
from .experiment import Experiment

# Together these keep the end of a run within 10 s of its cause.
_LEARNER_SECONDS, _REPLAY_SECONDS = 7.0, 1.5
_ACTOR_SECONDS = 3.0
_POLL_SECONDS = 0.05


class Launcher:
    def __init__(self, experiment: Experiment, folder: Path, stop: Stop) -> None:
        self._experiment, self._folder, self._stop = experiment, folder, stop
        self._display = Display(experiment.env.id, experiment.steps)
        self._children: list[Child] = []
        self._address = ""
        self._summary: Summary | None = None
        self._failure = ""
        self._failure_status = 1
        # Our own flags must not leak into the children's. The token keeps other users out.
        self._variables = {k: v for k, v in os.environ.items() if not k.startswith("HEADRACE_")}
        self._variables["HEADRACE_TOKEN"] = secrets.token_hex(16)

    async def run(self) -> int:
        """Returns the exit status."""
        with self._display:
            try:
                await self._supervise()
            finally:
                await self._wind_down()
        if self._summary:
            reason = self._failure and f"the {self._failure.partition(':')[0]}"
            summary = dataclasses.replace(self._summary, reason=reason or self._stop.reason)
            write_summary(self._folder, summary)
            say(describe_end(summary, self._folder))
        elif not self._failure:
            say(f"Run ended: {self._stop.reason}, before training began.")
        if self._failure:
            say(f"Error: the {self._failure}", error=True)
            return self._failure_status
        return self._stop.exit_status

    def _start(self, name: str, *arguments: str) -> None:
        self._children.append(Child(name, arguments, self._variables, self._hear))

    async def _supervise(self) -> None:
        config, experiment = str(self._folder.resolve() / CONFIG), self._experiment
        self._start("replay server", "replay", config, "--listen=127.0.0.1:0")
        await self._watch(until=lambda: bool(self._address))
        if self._stop:
            return
        replay = f"--replay={self._address}"
        self._start("learner", "learner", config, replay, f"--out={self._folder}")
        module = user_module(experiment.env.id)
        for _ in range(experiment.actor.count):
            self._start("actor", "actor", replay, *([f"--allow-import={module}"] if module else []))
        await self._watch(until=lambda: False)

    async def _watch(self, until: Callable[[], bool]) -> None:
        while not self._stop and not until():
            await asyncio.sleep(_POLL_SECONDS)
            for child in self._children:
                if child.status is not None:
                    await child.drain()
                    if not self._stop and not (child.status == 0 and child.name == "actor"):
                        self._fail(f"{child.name} {child.describe_exit()}")
            actors = [child for child in self._children if child.name == "actor"]
            if actors and all(actor.status is not None for actor in actors):
                # They leave when the run has finished, which the learner is about to tell us.
                await self._wait_for(self._children[1:2], _LEARNER_SECONDS / 2)
                await self._children[1].drain()
                if not self._stop:
                    self._fail("actors were all stopped")

    def _hear(self, child: Child, kind: str, value: Any) -> None:
        match kind:
            case "listening":
                self._address = value
            case "progress":
                self._display.show(Progress(**value))
            case "ended":
                self._summary = Summary(**value)
                self._stop.request(self._summary.reason)
            case "failed":
                self._fail(f"{child.name} failed: {value['message']}", value["status"])
            case "output":
                say(value, error=True)

    def _fail(self, what: str, status: int = 1) -> None:
        """Only the first failure is shown: the others are its echoes."""
        if not self._failure:
            self._failure, self._failure_status = what, status
        self._stop.request("a failure")

    async def _wind_down(self) -> None:
        replay, others = self._children[:1], self._children[1:]
        learner, actors = others[:1], others[1:]
        try:
            for child in others:
                child.terminate()
            started = time.monotonic()
            await self._wait_for(learner, _LEARNER_SECONDS)
            if learner and learner[0].status is None:
                self._fail(f"learner did not stop within {_LEARNER_SECONDS:g} s, and was killed")
            await self._wait_for(actors, _ACTOR_SECONDS - (time.monotonic() - started))
            for child in replay:
                child.terminate()
            await self._wait_for(replay, _REPLAY_SECONDS)
        finally:
            for child in self._children:
                child.kill()
        await asyncio.gather(*(child.drain() for child in self._children))

    @staticmethod
    async def _wait_for(children: list[Child], seconds: float) -> None:
        end = time.monotonic() + seconds
        while any(child.status is None for child in children) and time.monotonic() < end:
            await asyncio.sleep(_POLL_SECONDS / 2)
