"""The program of a subprocess that steps some environments."""

import contextlib
from typing import Any

from ..core.child import Parent, serve_parent
from ..core.errors import HeadraceError
from .factory import make_in_process
from .failures import Failure, Watchdog


def main(parent: Parent) -> None:
    """Answers each request with its result or error, and the failures that it met on the way."""
    failures: list[Failure] = []

    def answer(result: Any) -> None:
        parent.send((result, failures))
        failures.clear()

    request = parent.receive()
    watchdog = Watchdog(request.config.timeout_seconds, lifeline=parent.fileno())
    try:
        with contextlib.closing(make_in_process(request, watchdog, failures.append)) as envs:
            answer(envs.spaces)
            answer(envs.receive())
            for method, *arguments in iter(parent.receive, None):
                if method == "step":
                    for actions in arguments[0]:
                        envs.send(*actions)
                    answer(envs.receive())
                else:
                    answer(getattr(envs, method)())
    except HeadraceError as error:
        answer(error)


if __name__ == "__main__":
    serve_parent(main)
