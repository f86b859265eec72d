"""Writers for asyncio. The blocking ones wrap these."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Self

from numpy.typing import ArrayLike

from ..core.codec import Codec, signature_of
from ..core.errors import HeadraceError, RefusedError
from ..core.limits import check_offer
from ..core.signature import check_name, to_wire
from ..proto import replay_pb2 as pb
from .cutter import Cut, Cutter
from .deadline import GRACE_SECONDS, Deadline
from .outbox import Outbox
from .results import WriterStats
from .shards import Shards
from .write_link import Parcel

Trajectory = Mapping[str, ArrayLike]

FLUSH_AFTER_ERROR_SECONDS = 2.0
"""Leaving a block by an exception still flushes, but must not hold the exception up."""
_WORTH_A_THREAD = 256 * 1024


class AsyncWriter:
    """Sends trajectories to one table in the background. Made by `AsyncClient.writer`."""

    def __init__(
        self, shards: Shards, table: str, producer: str, buffer_bytes: int, timeout: float
    ) -> None:
        check_name("A producer's name", producer)
        self._table, self._producer, self._timeout = table, producer, timeout
        self._outbox = Outbox(shards, table, buffer_bytes)
        self._codec: Codec | None = None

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
        if sum(getattr(array, "nbytes", 0) for array in trajectory.values()) > _WORTH_A_THREAD:
            parcel = await asyncio.to_thread(self._pack, *arguments)
        else:
            parcel = self._pack(*arguments)
        await self._add(parcel, deadline)

    def _pack(
        self, trajectory: Trajectory, policy_version: int, priority: float, steps: int | None
    ) -> Parcel:
        try:
            codec = self._codec or Codec(signature_of(trajectory))
            arrays = codec.arrays(trajectory)
            steps = min(map(len, arrays)) if steps is None else steps
            check_offer(steps, policy_version, priority)
        except RefusedError:
            self._outbox.refused["invalid"] += 1
            raise
        self._codec = codec
        payload = codec.encode(arrays)
        offer = pb.Offer(
            size=len(payload), steps=steps, policy_version=policy_version, priority=priority
        )
        return Parcel(payload, offer, sum(array.nbytes for array in arrays))

    async def _add(self, parcel: Parcel, deadline: Deadline) -> None:
        outbox = self._outbox
        if outbox.try_add(parcel):
            return
        assert self._codec
        signature = to_wire(self._codec.signature)
        outbox.connect(
            pb.WriteOpen(table=self._table, producer=self._producer, signature=signature)
        )
        if not await outbox.changed.until(lambda: outbox.try_add(parcel), deadline.left()):
            raise deadline.error(f"room to write to table {self._table!r}", outbox.reasons())

    async def flush(self, *, timeout: float | None = None) -> None:
        """Waits until a server has accepted all that was put. After a timeout, sending goes on."""
        outbox, deadline = self._outbox, Deadline(timeout, self._timeout)
        if not await outbox.changed.until(outbox.is_flushed, deadline.left()):
            awaited = f"table {self._table!r} to accept {outbox.pending:,} trajectories"
            raise deadline.error(awaited, outbox.reasons())

    def stats(self) -> WriterStats:
        return self._outbox.stats()

    def step_writer(self, length: int) -> "AsyncStepWriter":
        """Cuts the steps of one environment into trajectories of up to `length`."""
        return AsyncStepWriter(self, length)

    async def close(self, *, timeout: float | None = None) -> None:
        """Flushes and disconnects. What is still pending after a timeout is given up."""
        try:
            if self._outbox.pending and not self._outbox.is_closed:
                await self.flush(timeout=timeout)
        finally:
            await self._outbox.close(GRACE_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            await self.close()
        else:
            with contextlib.suppress(HeadraceError):
                await self.close(timeout=min(self._timeout, FLUSH_AFTER_ERROR_SECONDS))


class AsyncStepWriter:
    """Takes one step at a time. Leaving its block writes the steps that are left."""

    def __init__(self, writer: AsyncWriter, length: int) -> None:
        self._writer, self._cutter = writer, Cutter(length)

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
