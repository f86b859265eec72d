"""Lets a few downloads of weights run at a time, in the order in which they were asked for.

All at once, a thousand would crowd out the writers, and each would hold buffers meanwhile.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from ..core.transport import CHUNK_BYTES

_TURNS = 8
_GRACE_SECONDS = 1.0
_SLOWEST_BYTES_PER_SECOND = 4e6
"""A download that falls behind this pace goes on, but gives its turn to the next."""
_SHARE_OF_CROWD = 0.25
"""While writers crowd the server, the bytes of weights that go out for each byte that comes in."""
_POLL_SECONDS = 0.02


class Turns:
    def __init__(self, is_crowded: Callable[[], bool], bytes_received: Callable[[], int]) -> None:
        self._is_crowded = is_crowded
        self._bytes_received = bytes_received
        self._free = asyncio.Semaphore(_TURNS)
        self._line = asyncio.Lock()
        self._next_earned = 0.0

    @property
    def has_a_wait(self) -> bool:
        return self._free.locked() or self._line.locked() or self._must_yield()

    def _earned(self) -> float:
        """The slowest pace is granted anyway, so that stalled writers cannot stop the weights."""
        by_time = time.monotonic() * _SLOWEST_BYTES_PER_SECOND
        return by_time + self._bytes_received() * _SHARE_OF_CROWD

    def _must_yield(self) -> bool:
        return self._is_crowded() and self._earned() < self._next_earned

    @contextlib.asynccontextmanager
    async def take(self, size: int) -> AsyncIterator[Callable[[], None]]:
        """Yields a function to call before each chunk of a download of `size` bytes."""
        async with self._line:
            while self._must_yield():
                await asyncio.sleep(_POLL_SECONDS)
            await self._free.acquire()
            earned = self._earned()
            # Little is saved up, and a calm leaves no debt.
            self._next_earned = min(earned, max(self._next_earned, earned - _TURNS * size)) + size
        loop = asyncio.get_running_loop()
        due = loop.time() + _GRACE_SECONDS
        is_held = True

        def give_up() -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                self._free.release()

        timer = loop.call_at(due, give_up)

        def note_chunk() -> None:
            nonlocal due, timer
            timer.cancel()
            due += CHUNK_BYTES / _SLOWEST_BYTES_PER_SECOND
            timer = loop.call_at(due, give_up)

        try:
            yield note_chunk
        finally:
            timer.cancel()
            give_up()
