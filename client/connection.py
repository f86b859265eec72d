"""What a client and all that it makes have in common, and how that is released."""

import asyncio
import contextlib
import functools
import math
import os
import weakref
from collections.abc import Sequence

from ..core.errors import HeadraceError
from .deadline import Deadline
from .outbox import Outbox
from .shards import Shards, Tls

LAST_FLUSH_SECONDS = 2.0
"""For a flush that nobody asked for, and that must not hold up an exception or an exit."""


class Connection:
    """The client, its writers and its iterators hold it. It closes when the last is garbage."""

    def __init__(
        self, addresses: str | Sequence[str], token: str | None, tls: Tls | None, timeout: float
    ) -> None:
        self.shards = Shards(addresses, token or os.environ.get("HEADRACE_TOKEN") or None, tls)
        self.timeout = Deadline(timeout, timeout).seconds
        self.outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()
        close = functools.partial(_close, self.shards, self.outboxes, math.inf)
        weakref.finalize(self, self.shards.finish_later, close).atexit = False

    async def close(self) -> None:
        await _close(self.shards, self.outboxes, LAST_FLUSH_SECONDS)


async def _close(shards: Shards, outboxes: weakref.WeakSet[Outbox], seconds: float) -> None:
    deadline = Deadline(seconds, 0)
    try:
        for outbox in list(outboxes):
            with contextlib.suppress(HeadraceError):
                await outbox.changed.until(outbox.is_flushed, deadline.left())
        if farewells := shards.farewells:
            await asyncio.wait(farewells, timeout=LAST_FLUSH_SECONDS)
    finally:
        await shards.close()
