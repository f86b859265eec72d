"""The one event loop that serves every blocking client of a process."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

from ..core.errors import HeadraceError

Result = TypeVar("Result")

# gRPC reads this when it starts. Its fork handlers abort one child in four of a busy client.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_owner = 0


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


def run(coroutine: Coroutine[Any, Any, Result]) -> Result:
    if _loop is not None and _owner != os.getpid():
        coroutine.close()
        raise ForkedError
    future = asyncio.run_coroutine_threadsafe(coroutine, _running_loop())
    try:
        return future.result()
    except concurrent.futures.CancelledError:
        raise HeadraceError("The client is closed.") from None
    finally:
        future.cancel()  # after Ctrl-C
        # An error's traceback holds this frame and all its callers', and the future holds the
        # error. That cycle would keep the callers' batches until a rare full collection.
        del future
