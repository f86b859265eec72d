"""Waits that have no deadline, but end on a request to stop and say why they last."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from .errors import DeadlineError
from .stopping import POLL_SECONDS, Stop

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_FIRST_REPORT_SECONDS = 10.0
_LONGEST_SILENCE_SECONDS = 600.0


def retry(
    attempt: Callable[[float], Result],
    stop: Stop,
    seconds: float = POLL_SECONDS,
    report_after: float = _FIRST_REPORT_SECONDS,
) -> Result:
    """Calls `attempt` with a timeout of `seconds` until it does not time out."""
    started = time.monotonic()
    while True:
        stop.check()
        try:
            return attempt(seconds)
        except DeadlineError as error:
            if (waited := time.monotonic() - started) >= report_after:
                log.info("Waited %.0f s for %s.", waited, error.awaited)
                report_after += min(2 * report_after, _LONGEST_SILENCE_SECONDS)
