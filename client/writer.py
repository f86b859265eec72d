"""Writers for asyncio. The blocking ones wrap these."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Self

from numpy.typing import ArrayLike

from ..core.codec import BYTES_WORTH_A_THREAD, Codec, signature_of
from ..core.errors import HeadraceError, RefusedError
from ..core.limits import check_offer
from ..core.signature import check_name, to_wire
from ..proto import replay_pb2 as pb
from .cutter import Cut, Cutter
from .deadline import GRACE_SECONDS, Deadline
from .outbox import Outbox
from .results import WriterStats
from .write_link import Parcel

Trajectory = Mapping[str, ArrayLike]

LAST_FLUSH_SECONDS = 2.0
"""For a flush that nobody asked for, and that must not hold up an exception or an exit."""


class AsyncWriter:
    """Sends trajectories to one table in the background. Made by `AsyncClient.writer`."""

    def __init__(self, outbox: Outbox, table: str, producer: str, timeout: float) -> None:
        check_name("A producer's name", producer)
        self._table, self._producer, self._timeout = table, producer, timeout
        self._outbox = outbox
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
        arrays = trajectory.values() if isinstance(trajectory, Mapping) else ()
        if sum(getattr(array, "nbytes", 0) for array in arrays) > BYTES_WORTH_A_THREAD:
            parcel = await asyncio.to_thread(self._pack, *arguments)
        else:
            parcel = self._pack(*arguments)
        await self._add(parcel, deadline)

    def _pack(
        self, trajectory: Trajectory, policy_version: int, priority: float, steps: int | None
    ) -> Parcel:
        try:
            if not isinstance(trajectory, Mapping):
                raise RefusedError("A trajectory must be a dict of arrays by name.")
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
        return Parcel(payload, offer, sum(array.nbytes for array in arrays), codec.signature)

    async def _add(self, parcel: Parcel, deadline: Deadline) -> None:
        outbox = self._outbox
        if outbox.try_add(parcel):
            return
        signature = to_wire(parcel.signature)
        outbox.connect(
            pb.WriteOpen(table=self._table, producer=self._producer, signature=signature)
        )
        outbox.hurry()
        try:
            added = await outbox.changed.until(lambda: outbox.try_add(parcel), deadline.left())
        except RefusedError:
            if outbox.start_over():  # the next trajectory may well have another shape
                self._codec = None
            raise
        if not added:
            raise deadline.error(f"room to write to table {self._table!r}", outbox.reasons())

    async def flush(self, *, timeout: float | None = None) -> None:
        """Waits until a server has accepted all that was put. After a timeout, sending goes on."""
        outbox, deadline = self._outbox, Deadline(timeout, self._timeout)
        if not await outbox.changed.until(outbox.is_flushed, deadline.left()):
            awaited = f"table {self._table!r} to accept {outbox.pending:,} trajectories"
            raise deadline.error(awaited, outbox.reasons())
        outbox.raise_late_refusal()

    def stats(self) -> WriterStats:
        return self._outbox.stats()

    def step_writer(self, length: int) -> "AsyncStepWriter":
        """Cuts the steps of one environment into trajectories of up to `length`."""
        return AsyncStepWriter(self, length)

    async def close(self, *, timeout: float | None = None) -> None:
        """Flushes and disconnects. What is still pending after a timeout is given up."""
        try:
            if not self._outbox.is_closed:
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
                await self.close(timeout=min(self._timeout, LAST_FLUSH_SECONDS))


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
