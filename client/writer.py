"""Writers for asyncio. The blocking ones wrap these."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Self

from numpy.typing import ArrayLike

from ..core.codec import BYTES_WORTH_A_THREAD
from ..core.errors import HeadraceError
from .connection import LAST_FLUSH_SECONDS
from .cutter import Cut, Cutter
from .deadline import GRACE_SECONDS, Deadline
from .packer import Packer, Trajectory
from .results import WriterStats


class AsyncWriter:
    """Sends trajectories to one table in the background. Made by `AsyncClient.writer`."""

    def __init__(self, packer: Packer) -> None:
        self._packer = packer
        self._outbox = packer.outbox
        self._timeout = packer.connection.timeout

    async def put(
        self,
        trajectory: Trajectory,
        *,
        policy_version: int = 0,
        priority: float = 1.0,
        steps: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Copies a trajectory into the writer's buffer, waiting for room there.

        Its arrays have time first. `steps` defaults to the length of the shortest. If this
        raises, the trajectory was not taken; `flush` tells when a server has accepted it.
        """
        deadline = Deadline(timeout, self._timeout)
        arguments = (trajectory, policy_version, priority, steps)
        arrays = trajectory.values() if isinstance(trajectory, Mapping) else ()
        if sum(getattr(array, "nbytes", 0) for array in arrays) > BYTES_WORTH_A_THREAD:
            parcel = await asyncio.to_thread(self._packer.pack, *arguments)
        else:
            parcel = self._packer.pack(*arguments)
        await self._packer.add(parcel, deadline)

    async def flush(self, *, timeout: float | None = None) -> None:
        """Waits until a server has accepted all that was put. After a timeout, sending goes on."""
        outbox = self._outbox
        deadline = Deadline(timeout, self._timeout)
        if not await outbox.changed.until(outbox.is_flushed, deadline.left()):
            awaited = f"table {self._packer.table!r} to accept {outbox.pending:,} trajectories"
            raise deadline.error(awaited, outbox.reasons())
        outbox.raise_late_refusal()

    def stats(self) -> WriterStats:
        return self._outbox.stats()

    def step_writer(self, length: int) -> "AsyncStepWriter":
        """Cuts the steps of one environment into trajectories of up to `length`."""
        return AsyncStepWriter(self, length)

    async def close(self, *, timeout: float | None = None) -> None:
        """Flushes and disconnects. What is still pending after a timeout is given up."""
        is_told = False
        try:
            if not self._outbox.is_closed:
                await self.flush(timeout=timeout)
        except HeadraceError:
            is_told = True
            raise
        finally:
            await self._outbox.close(GRACE_SECONDS, is_told)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            await self.close()
        else:
            seconds = min(self._timeout, LAST_FLUSH_SECONDS)
            try:
                with contextlib.suppress(HeadraceError):
                    await self._outbox.changed.until(self._outbox.is_flushed, seconds)
            finally:
                await self._outbox.close(GRACE_SECONDS)


class AsyncStepWriter:
    """Takes one step at a time. Leaving its block writes the steps that are left."""

    def __init__(self, writer: AsyncWriter, length: int) -> None:
        self._writer = writer
        self._cutter = Cutter(length)

    async def append(
        self,
        step: Mapping[str, ArrayLike],
        *,
        last: bool = False,
        policy_version: int = 0,
        timeout: float | None = None,
    ) -> None:
        """`last` ends the trajectory early. If this raises, the step was not taken."""
        await self._put(self._cutter.append(step, policy_version, last), timeout)

    async def cut(self, *, timeout: float | None = None) -> None:
        """Writes the steps that are held, as a short trajectory."""
        await self._put(self._cutter.rest(), timeout)

    async def _put(self, cut: Cut | None, timeout: float | None) -> None:
        if cut:
            await self._writer.put(
                cut.trajectory, policy_version=cut.policy_version, timeout=timeout
            )
            self._cutter.clear()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            await self.cut()
