"""What is said about an environment that fails, and when enough is enough."""

import collections
import contextlib
import logging
import os
import traceback
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from ..core.errors import ConfigError, HeadraceError
from ..core.stopping import Stopped

log = logging.getLogger(__name__)

FAIR_STEPS = 100
"""An environment that lasts this long gives data worth having, even if it then fails."""
_MOST_STRIKES = 5


class MismatchError(HeadraceError):
    """An environment broke the promise of its own spaces. Rebuilding it would only hide that."""


class Hung(BaseException):
    """Interrupts a call that has hung. An environment's `except Exception` lets it through."""


FAILURES = (Exception, Hung, SystemExit)
"""What a call into an environment may raise."""


def raise_unless_failure(error: BaseException, owner: int) -> None:
    """`owner` is the process that built the environment."""
    if os.getpid() != owner:  # a child that the environment forked is exiting
        os._exit(int(not isinstance(error, SystemExit) or bool(error.code)))
    if isinstance(error, Stopped):
        raise error


class Failure(NamedTuple):
    place: str
    """Where it was raised, which is the same in every process for the same fault."""
    summary: str
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}"
        summary = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")
        return cls(place, summary, "".join(traceback.format_exception(error)))


Report = Callable[[Failure], None]


class FailureLog:
    def __init__(self, env_id: str) -> None:
        self._env_id = env_id
        self._seen: set[str] = set()

    def __call__(self, failure: Failure) -> None:
        if failure.place in self._seen:
            log.debug("%s failed again: %s.", self._env_id, failure.summary)
            return
        self._seen.add(failure.place)
        log.warning(
            "%s failed and is being rebuilt. Repeats of this are not shown.\n%s",
            self._env_id,
            failure.traceback.rstrip() or failure.summary,
            extra={"once": f"{self._env_id}: {failure.place}"},
        )


class Strikes:
    """Counts failures in a row. Progress anywhere clears them all, so bad luck ends no run."""

    def __init__(self, env_id: str, report: Report) -> None:
        self._env_id = env_id
        self._report = report
        self._counts = collections.Counter[Hashable]()

    def clear(self) -> None:
        self._counts.clear()

    def add_error(self, culprit: Hashable, error: BaseException) -> None:
        if isinstance(error, ConfigError):  # on a rebuild, its cause is what matters
            error = error.__cause__ or error
        # Hangs are counted together, or it would take five time-outs for every environment.
        self.add(Hung if isinstance(error, Hung) else culprit, Failure.of(error))

    def add(self, culprit: Hashable, failure: Failure) -> None:
        self._report(failure)
        self._counts[culprit] += 1
        if self._counts[culprit] >= _MOST_STRIKES:
            raise HeadraceError(
                f"{self._env_id} always fails: {_MOST_STRIKES} times in a row, it could not be "
                f"rebuilt, finish an episode or last {FAIR_STEPS} steps. {failure.summary}."
            ) from None


@contextlib.contextmanager
def explaining(attempt: str) -> Iterator[None]:
    """Turns whatever the user's settings make a library raise into one line."""
    try:
        yield
    except (ConfigError, Stopped):
        raise
    except Exception as error:
        failure = Failure.of(error)
        reason = failure.summary.partition(" was raised from")[0].partition(": ")[2]
        raise ConfigError(f"{attempt} failed with {failure.place}: {reason}.") from error
