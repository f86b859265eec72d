"""Runs `headrace` commands as child processes. `process.py` holds the child's side."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ..core.child import Child, Patience
from ..core.objects import Objects
from ..core.stopping import Stop
from ..runs.progress import Summary
from .process import ASSIGNMENTS_VARIABLE, HURRY, Failure

_COMMANDS = "headrace.cli"
_LAUNCHER_PATIENCE = Patience(silent_seconds=600)


def start_command(
    name: str,
    arguments: Sequence[str],
    variables: Mapping[str, str],
    patience: Patience,
    objects: Objects | Literal["ours"] | None = "ours",
    module: str = _COMMANDS,
) -> Child:
    """Starts a `headrace` command, without our `HEADRACE_` variables, which would set its flags."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        # Those that guard the simulators' port are meant for a run's actors.
        if not name.startswith("HEADRACE_") or name.startswith("HEADRACE_SIMULATOR_")
    }
    environment = {**inherited, **variables}
    return Child(
        name,
        module,
        arguments,
        environment,
        patience=patience,
        captures_output=True,
        objects=objects,
    )


def events_of(command: Child) -> Iterator[tuple[str, Any]]:
    """Yields a command's output lines and events, each as its kind and its value."""
    yield from (("output", line) for line in command.output_lines())
    yield from command.messages()


class Command:
    """This class follows a command that is the child of a sweep or of a Python call."""

    def __init__(
        self, arguments: Sequence[str], variables: Mapping[str, str], module: str = _COMMANDS
    ) -> None:
        self.child = start_command("run", arguments, variables, _LAUNCHER_PATIENCE, module=module)
        self.failure: Failure | None = None
        self.exit_description = ""

    def advance(self, stop: Stop, is_unwanted: bool = False) -> Iterator[tuple[str, Any]]:
        """Passes on any request to stop, and yields new events.

        Call this repeatedly until `exit_description` is set.
        """
        if stop or is_unwanted:
            self.child.terminate()
        if stop.is_hurried():
            self.child.send(HURRY)
        if why := self.child.why_lost():
            self.child.kill()
        for kind, value in events_of(self.child):
            if kind == "failed":
                self.failure = value
            elif kind == "once":
                yield "output", value[1]
            else:
                yield kind, value
        self.exit_description = why


class TrainCommand(Command):
    """This command is `headrace train`. It keeps the run's folder and summary."""

    def __init__(
        self,
        arguments: Sequence[str],
        assignments: Sequence[str],
        variables: Mapping[str, str] = {},
    ) -> None:
        """Starts the command.

        `assignments` are its `--set` values. They go in an environment variable, because any user
        can read a command line.
        """
        private = {ASSIGNMENTS_VARIABLE: json.dumps(assignments)}
        super().__init__(["train", *arguments], {**variables, **private})
        self.summary: Summary | None = None
        self.folder = Path()

    def advance(self, stop: Stop, is_unwanted: bool = False) -> Iterator[tuple[str, Any]]:
        for kind, value in super().advance(stop, is_unwanted):
            if kind == "ended":
                self.summary, self.folder = value
            else:
                yield kind, value
