"""Flushes the writers that are still open when the interpreter exits, and logs what is lost."""

import functools
import multiprocessing.util
import os
import time
import weakref

from .connection import LAST_FLUSH_SECONDS
from .outbox import Outbox


def flush_at_exit(outbox: Outbox) -> None:
    _outboxes_of(os.getpid()).add(outbox)


@functools.cache
def _outboxes_of(pid: int) -> weakref.WeakSet[Outbox]:
    outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()
    # Unlike atexit, this also runs in a child of multiprocessing, and never in another process.
    multiprocessing.util.Finalize(None, _flush, (outboxes,), exitpriority=0)
    return outboxes


def _flush(outboxes: weakref.WeakSet[Outbox]) -> None:
    end = time.monotonic() + LAST_FLUSH_SECONDS
    for outbox in list(outboxes):
        while outbox.is_sending and time.monotonic() < end:
            time.sleep(0.005)
        outbox.report_loss()
