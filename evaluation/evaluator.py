"""The program that evaluates checkpoints for a learner, with the CPU that training leaves over."""

import contextlib
import math
import os
import time
from pathlib import Path

from ..core.child import Parent, serve_parent
from ..core.errors import HeadraceError, describe
from ..core.spaces import SECONDS_TO_BUILD
from ..core.stopping import Stop
from ..envs.factory import import_environment
from ..envs.names import derive_seed
from ..runs.folder import VIDEOS

_NICENESS = 10
_SECONDS_TO_IMPORT = 15.0
"""What importing the environment's module may take beyond `env.timeout_seconds`."""


class _Deadline:
    """Tells the learner how long the next piece of work may take, at most once a second."""

    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._seconds = 0.0
        self._told_at = 0.0

    def expect(self, seconds: float) -> None:
        if seconds != self._seconds or time.monotonic() > self._told_at + 1:
            self._parent.set_deadline(seconds)
            self._seconds = seconds
            self._told_at = time.monotonic()


def main(parent: Parent) -> None:
    """Takes the run's settings, and then answers each checkpoint's steps with a result or error."""
    env, config, folder, seed = parent.receive()
    home = Path.cwd()
    deadline = _Deadline(parent)
    deadline.expect(env.timeout_seconds + _SECONDS_TO_IMPORT)
    with contextlib.suppress(HeadraceError):  # each evaluation will report it
        import_environment(env)
    deadline.expect(math.inf)
    os.nice(_NICENESS)
    from .episodes import Evaluation, evaluate

    for steps in iter(parent.receive, None):
        os.chdir(home)  # an environment may have left it
        deadline.expect(SECONDS_TO_BUILD)
        video = Path(folder, VIDEOS, f"{steps:012}.mp4") if config.video else None
        wanted = Evaluation(
            folder=folder,
            checkpoint=str(steps),
            episodes=config.episodes,
            max_steps=config.max_steps,
            greedy=not config.sample,
            held_out=config.held_out,
            # The same episodes each time, and not those that `headrace eval` will judge `best` by.
            seed=derive_seed(seed, 1, 1),
            video=video,
            changes={"env": {"args": config.env_args}},
            threads=1,
        )
        try:
            if video:
                video.parent.mkdir(exist_ok=True)
            result = evaluate(wanted, Stop(), deadline.expect)
        except Exception as error:
            result = {"error": describe(error)}
        deadline.expect(math.inf)
        parent.send(result)


if __name__ == "__main__":
    serve_parent(main)
