"""The program that runs one logger for a learner."""

import functools
import queue
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...core.errors import describe
from ...core.sidecar import serve
from .config import LoggerConfig
from .following import Activity, follow


def main(requests: "queue.SimpleQueue[Any]", answer: Callable[[Any], None]) -> None:
    folder, after_updates, settings = requests.get()
    config = LoggerConfig.model_validate(settings)

    def report(activity: Activity, asks_to_stop: bool) -> None:
        answer({"activity": activity, "stop": asks_to_stop})

    try:
        logger = config.find_class()(Path(folder), **config.args)
        why_over = functools.partial(_next_or_empty, requests)
        follow(logger, Path(folder), after_updates, why_over, report)
        answer({"done": True})
    except (Exception, SystemExit) as error:
        answer({"error": describe(error) if isinstance(error, Exception) else "it called exit."})


def _next_or_empty(requests: "queue.SimpleQueue[str]") -> str:
    return "" if requests.empty() else requests.get()


if __name__ == "__main__":
    serve(main)
