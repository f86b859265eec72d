"""Lets a few downloads of weights run at a time, in the order in which they were asked for.

All at once, a thousand would crowd out the writers, and each would hold buffers meanwhile.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

_TURNS = 8
_GRACE_SECONDS = 1.0
_SLOWEST_BYTES_PER_SECOND = 4e6
"""A download that falls behind this pace goes on, but gives its turn to the next."""


class Turns:
    def __init__(self) -> None:
        self._free = asyncio.Semaphore(_TURNS)

    @property
    def are_taken(self) -> bool:
        return self._free.locked()

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[Callable[[int], None]]:
        """Yields a function to call with the size of each chunk that is about to be sent."""
        await self._free.acquire()
        loop = asyncio.get_running_loop()
        due = loop.time() + _GRACE_SECONDS
        is_held = True

        def give_up() -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                self._free.release()

        timer = loop.call_at(due, give_up)

        def note_chunk(size: int) -> None:
            nonlocal due, timer
            timer.cancel()
            due += size / _SLOWEST_BYTES_PER_SECOND
            timer = loop.call_at(due, give_up)

        try:
            yield note_chunk
        finally:
            timer.cancel()
            give_up()
