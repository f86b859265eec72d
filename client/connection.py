"""The connection that a client shares with its writers and iterators, and its cleanup."""

import asyncio
import contextlib
import functools
import math
import multiprocessing.util
import os
import time
import weakref
from collections.abc import Sequence

from ..core.errors import HeadraceError
from .deadline import GRACE_SECONDS, Deadline
from .inbox import Inbox
from .outbox import Outbox
from .shards import Shards, Tls

LAST_FLUSH_SECONDS = 2.0
"""The time limit of an implicit flush, which must not hold up an exception or an exit."""


class Connection:
    """A client's shards and buffers. It closes once no client, writer or iterator holds it."""

    def __init__(
        self, addresses: str | Sequence[str], token: str | None, tls: Tls | None, timeout: float
    ) -> None:
        self.shards = Shards(addresses, token or os.environ.get("HEADRACE_TOKEN") or None, tls)
        self.timeout = Deadline(timeout, timeout).seconds
        self.outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()
        self.inboxes: weakref.WeakSet[Inbox] = weakref.WeakSet()
        close = functools.partial(_close, self.shards, self.outboxes, self.inboxes, math.inf)
        weakref.finalize(self, self.shards.finish_later, close).atexit = False

    async def close(self) -> None:
        await _close(self.shards, self.outboxes, self.inboxes, LAST_FLUSH_SECONDS)


async def _close(
    shards: Shards,
    outboxes: weakref.WeakSet[Outbox],
    inboxes: weakref.WeakSet[Inbox],
    seconds: float,
) -> None:
    deadline = Deadline(seconds)
    try:
        for outbox in list(outboxes):
            with contextlib.suppress(HeadraceError):
                await outbox.changed.until(outbox.is_flushed, deadline.left())
        if shards.closing_readers:
            await asyncio.wait(shards.closing_readers, timeout=LAST_FLUSH_SECONDS)
        # The readers' last acknowledgements may not have been sent yet.
        await asyncio.gather(*(inbox.close(GRACE_SECONDS, "client") for inbox in list(inboxes)))
    finally:
        await shards.close()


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
