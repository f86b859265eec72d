"""The background event loop of the blocking API, and deadlines for the calls on it."""

import asyncio
import concurrent.futures
import math
import os
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

import uvloop

from ..core.errors import DeadlineError, HeadraceError, RefusedError

_Result = TypeVar("_Result")

# gRPC reads this at start. With its fork handlers on, one in four forks of a busy client aborts.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_owner = 0

GRACE_SECONDS = 0.25
"""A call may overrun its deadline by this much, to receive the server's own error."""


class ForkedError(HeadraceError):
    def __str__(self) -> str:
        return (
            "This process was forked from one that used a Client, which gRPC cannot survive. "
            'Start it with "spawn", as in multiprocessing_context="spawn" for a DataLoader.'
        )


def _running_loop() -> asyncio.AbstractEventLoop:
    global _loop, _owner
    with _lock:
        if _loop is None:
            _loop = uvloop.new_event_loop()
            _owner = os.getpid()
            threading.Thread(target=_loop.run_forever, name="headrace", daemon=True).start()
        return _loop


def run(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """Runs `coroutine` on the background event loop, and blocks until it has a result."""
    if _loop is not None and _owner != os.getpid():
        coroutine.close()
        raise ForkedError
    future = asyncio.run_coroutine_threadsafe(coroutine, _running_loop())
    try:
        return future.result()
    except concurrent.futures.CancelledError:
        raise HeadraceError("The client is closed.") from None
    finally:
        future.cancel()  # stops the coroutine after Ctrl-C
        # An error's traceback holds this frame and all its callers', and the future holds the
        # error. That cycle would keep the callers' batches until a rare full collection.
        del future


class Deadline:
    """The end of a call's time: `timeout` seconds from now, or `default` if that is None."""

    def __init__(self, timeout: float | None, default: float = math.inf) -> None:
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
    """A condition variable for one event loop. `notify` makes its waiters check again."""

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def notify(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], Any], seconds: float = math.inf) -> bool:
        """Returns true if `condition` came true in time. It is never called again after that."""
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
