"""Waiting with a limit."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from ..core.errors import DeadlineError, RefusedError

GRACE_SECONDS = 0.25
"""How long a call may overrun its deadline, to get the server's own error."""


class Deadline:
    def __init__(self, timeout: float | None, default: float) -> None:
        self.seconds = default if timeout is None else timeout
        if math.isnan(self.seconds) or self.seconds < 0:
            raise RefusedError(f"A timeout must be zero or more seconds, not {self.seconds}.")
        self._end = time.monotonic() + self.seconds

    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def for_rpc(self) -> float | None:
        return None if math.isinf(self.seconds) else self.left() + GRACE_SECONDS

    def error(self, awaited: str, reasons: Iterable[str] = ()) -> DeadlineError:
        why = "; ".join(dict.fromkeys(filter(None, reasons)))
        return DeadlineError.after(self.seconds, f"{awaited}{': ' * bool(why)}{why}")


class Signal:
    """Wakes those that wait for a condition, so that they check it again."""

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], Any], seconds: float = math.inf) -> bool:
        """Whether `condition` came true in time. It is not called again once it has."""
        loop = asyncio.get_running_loop()
        end = time.monotonic() + seconds
        while not condition():
            if (left := end - time.monotonic()) <= 0:
                return False
            waiter = loop.create_future()
            self._waiters.append(waiter)
            timer = loop.call_later(min(left, 3600) + 1e-3, self.notify)
            try:
                await waiter
            finally:
                timer.cancel()
                self._waiters.remove(waiter)
        return True
