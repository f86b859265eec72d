"""The program that plays checkpoints for a learner, with the CPU that training leaves over."""

import os
import queue
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..core.errors import describe
from ..core.sidecar import serve
from ..core.stopping import Stop
from ..envs.names import derive_seed
from ..experiment.job import EvalConfig
from ..runs.folder import VIDEOS
from .request import Evaluation

_NICENESS = 10


def main(requests: "queue.SimpleQueue[Any]", answer: Callable[[Any], None]) -> None:
    os.nice(_NICENESS)
    from .episodes import evaluate

    home = Path.cwd()
    while True:
        folder, steps, seed, settings = requests.get()
        os.chdir(home)  # an environment may have left it
        config = EvalConfig.model_validate(settings)
        video = Path(folder, VIDEOS, f"{steps:012}.mp4") if config.video else None
        wanted = Evaluation(
            folder=Path(folder),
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
            answer(evaluate(wanted, Stop()))
        except Exception as error:
            answer({"error": describe(error)})


if __name__ == "__main__":
    serve(main)
