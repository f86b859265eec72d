"""The writers for asyncio, and the encoding and step buffering shared with the blocking ones."""

import asyncio
import contextlib
import logging
import os
import weakref
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ..core.codec import BYTES_WORTH_A_THREAD, Array, Codec, as_array, signature_of
from ..core.errors import HeadraceError, RefusedError
from ..core.machine import process_name
from ..core.protocol import check_offer
from ..core.shared_memory import SMALLEST_SHARED
from ..core.signature import Signature, check_match, check_name, to_wire
from ..proto import replay_pb2 as pb
from .connection import LAST_FLUSH_SECONDS, Connection, flush_at_exit
from .deadline import GRACE_SECONDS, Deadline
from .outbox import Outbox
from .results import WriterStats
from .write_link import EncodedItem

Trajectory = Mapping[str, ArrayLike]

_RATIO_WORTH_ZSTD = 25
"""Frames that shrink this much, as Atari's do, are quicker to compress than to copy."""
_RAW_BETWEEN_PROBES = 127

log = logging.getLogger(__name__)


class WriterCore:
    """The part that both kinds of writer share: it encodes trajectories into the outbox.

    If it is garbage collected without being closed, what the outbox holds is still sent.
    """

    def __init__(
        self, connection: Connection, table: str, producer: str | None, buffer_bytes: int | None
    ) -> None:
        self._producer = producer or process_name()
        check_name("A producer's name", self._producer)
        self.connection = connection
        self.outbox = Outbox(connection.shards, table, buffer_bytes)
        self.table = table
        self._codec: Codec | None = None
        self._raw_left = 0
        """The number of trajectories that may go uncompressed before zstd is tried again."""
        connection.outboxes.add(self.outbox)
        flush_at_exit(self.outbox)
        weakref.finalize(self, connection.shards.finish_later, self.outbox.drain).atexit = False

    def encode(
        self,
        trajectory: Trajectory,
        policy_version: int,
        priority: float,
        steps: int | None,
        producer: str | None = None,
    ) -> EncodedItem:
        try:
            if not isinstance(trajectory, Mapping):
                raise RefusedError("A trajectory must be a dict of arrays by name.")
            codec = self._codec or Codec(signature_of(trajectory))
            arrays = codec.arrays(trajectory)
            steps = min(filter(None, map(len, arrays)), default=0) if steps is None else steps
            check_offer(steps, policy_version, priority)
            if producer is not None:
                check_name("A producer's name", producer)
        except RefusedError:
            self.outbox.refused["invalid"] += 1
            raise
        self._codec = codec
        size = sum(array.nbytes for array in arrays)
        payload: bytes | memoryview
        if size < SMALLEST_SHARED:
            payload = codec.encode(arrays)
        else:
            payload = self._encode_large(codec, arrays, size, int(steps))
        offer = pb.Offer(
            size=len(payload),
            steps=steps,
            policy_version=policy_version,
            priority=priority,
            producer=producer or "",
        )
        return EncodedItem(payload, offer, size, codec.signature, isinstance(payload, memoryview))

    def _encode_large(
        self, codec: Codec, arrays: list[Array], size: int, steps: int
    ) -> bytes | memoryview:
        if self._raw_left > 0 and self.outbox.may_send_raw(size, steps):
            self._raw_left -= 1
            return codec.encode_raw(arrays, self.outbox.spare_buffer())
        payload = codec.encode(arrays)
        self._raw_left = _RAW_BETWEEN_PROBES if size < _RATIO_WORTH_ZSTD * len(payload) else 0
        return payload

    async def add(self, item: EncodedItem, deadline: Deadline) -> None:
        outbox = self.outbox
        if outbox.try_add(item):
            return
        signature = to_wire(item.signature)
        outbox.connect(pb.WriteOpen(table=self.table, producer=self._producer, signature=signature))
        outbox.send_now()
        try:
            added = await outbox.changed.until(lambda: outbox.try_add(item), deadline.left())
        except RefusedError:
            if outbox.start_over():  # the next trajectory may well have another shape
                self._codec = None
            raise
        if not added:
            raise deadline.error(f"room to write to table {self.table!r}", outbox.reasons())


class AsyncWriter:
    """The asyncio form of `Writer`, which documents the arguments of every method."""

    def __init__(self, core: WriterCore) -> None:
        self._core = core
        self._outbox = core.outbox
        self._timeout = core.connection.timeout

    async def put(
        self,
        trajectory: Trajectory,
        *,
        policy_version: int = 0,
        priority: float = 1.0,
        steps: int | None = None,
        producer: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Copies a dict of time-first arrays into the writer's buffer, waiting for room."""
        deadline = Deadline(timeout, self._timeout)
        arguments = (trajectory, policy_version, priority, steps, producer)
        arrays = trajectory.values() if isinstance(trajectory, Mapping) else ()
        if sum(getattr(array, "nbytes", 0) for array in arrays) > BYTES_WORTH_A_THREAD:
            item = await asyncio.to_thread(self._core.encode, *arguments)
        else:
            item = self._core.encode(*arguments)
        await self._core.add(item, deadline)

    async def flush(self, *, timeout: float | None = None) -> None:
        """Waits until a server has accepted everything. After a timeout, sending goes on."""
        outbox = self._outbox
        deadline = Deadline(timeout, self._timeout)
        if not await outbox.changed.until(outbox.is_flushed, deadline.left()):
            awaited = f"table {self._core.table!r} to accept {outbox.pending:,} trajectories"
            raise deadline.error(awaited, outbox.reasons())
        outbox.raise_late_refusal()

    def stats(self) -> WriterStats:
        return self._outbox.stats()

    def step_writer(self, length: int) -> "AsyncStepWriter":
        """Returns a writer that groups one environment's steps into trajectories of `length`."""
        return AsyncStepWriter(self, length)

    async def close(self, *, timeout: float | None = None) -> None:
        """Flushes and disconnects. Whatever is still pending after a timeout is lost."""
        is_reported = False
        try:
            if not self._outbox.is_closed:
                await self.flush(timeout=timeout)
        except HeadraceError:
            is_reported = True
            raise
        finally:
            await self._outbox.close(GRACE_SECONDS, is_reported)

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


class Steps(NamedTuple):
    arrays: dict[str, Array]
    policy_version: int


class StepBuffer:
    """Collects steps into a trajectory.

    Completing one changes nothing until `clear`, so after a timeout the step can be appended again.
    """

    def __init__(self, length: int) -> None:
        if length < 1:
            raise RefusedError(f"A trajectory's length must be at least 1, not {length}.")
        self._length = length
        self._owner = os.getpid()
        self._steps: list[Steps] = []
        self._signature: Signature | None = None

    def append(
        self, step: Mapping[str, ArrayLike], policy_version: int, last: bool
    ) -> Steps | None:
        """Buffers the step, or returns the trajectory that it completes."""
        # Copy the arrays, since environments reuse their buffers.
        rows = {name: as_array(name, value)[np.newaxis].copy() for name, value in step.items()}
        signature = signature_of(rows)
        self._signature = self._signature or signature
        check_match(self._signature, signature)
        if last or len(self._steps) + 1 == self._length:
            return _join([*self._steps, Steps(rows, policy_version)])
        self._steps.append(Steps(rows, policy_version))
        return None

    def rest(self) -> Steps | None:
        return _join(self._steps) if self._steps else None

    def clear(self) -> None:
        self._steps.clear()

    def __del__(self) -> None:
        if getattr(self, "_steps", None) and os.getpid() == self._owner:
            log.warning("A step writer was let go with %d steps. Call cut().", len(self._steps))


def _join(steps: list[Steps]) -> Steps:
    arrays = {name: np.concatenate([s.arrays[name] for s in steps]) for name in steps[0].arrays}
    return Steps(arrays, min(step.policy_version for step in steps))


class AsyncStepWriter:
    """Takes one step at a time. Leaving its `async with` block writes the remaining steps."""

    def __init__(self, writer: AsyncWriter, length: int) -> None:
        self._writer = writer
        self._buffer = StepBuffer(length)

    async def append(
        self,
        step: Mapping[str, ArrayLike],
        *,
        last: bool = False,
        policy_version: int = 0,
        timeout: float | None = None,
    ) -> None:
        """Adds a step, and ends the trajectory if `last`. If this raises, it was not added."""
        await self._put(self._buffer.append(step, policy_version, last), timeout)

    async def cut(self, *, timeout: float | None = None) -> None:
        """Writes the buffered steps now, as a shorter trajectory."""
        await self._put(self._buffer.rest(), timeout)

    async def _put(self, steps: Steps | None, timeout: float | None) -> None:
        if steps:
            arrays, version = steps
            await self._writer.put(arrays, policy_version=version, timeout=timeout)
            self._buffer.clear()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            await self.cut()
