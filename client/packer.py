"""What both kinds of writer share: checking and encoding a trajectory, and waiting for room."""

import weakref
from collections.abc import Mapping

from numpy.typing import ArrayLike

from ..core.codec import Array, Codec, signature_of
from ..core.errors import RefusedError
from ..core.limits import check_offer
from ..core.machine import process_name
from ..core.shared_memory import SMALLEST_SHARED
from ..core.signature import check_name, to_wire
from ..proto import replay_pb2 as pb
from . import exiting
from .connection import Connection
from .deadline import Deadline
from .outbox import Outbox
from .write_link import Parcel

Trajectory = Mapping[str, ArrayLike]

_RATIO_WORTH_ZSTD = 25
"""Frames that shrink this much, as Atari's do, are quicker to compress than to copy."""
_RAW_TURNS = 127


class Packer:
    """Only its writer holds it. If that is let go unclosed, what it took is still sent."""

    def __init__(
        self, connection: Connection, table: str, producer: str | None, buffer_bytes: int | None
    ) -> None:
        self._producer = producer or process_name()
        check_name("A producer's name", self._producer)
        self.connection = connection
        self.outbox = Outbox(connection.shards, table, buffer_bytes)
        self.table = table
        self._codec: Codec | None = None
        self._raw_turns = 0
        """How many more may go uncompressed, before zstd is tried again."""
        connection.outboxes.add(self.outbox)
        exiting.flush_at_exit(self.outbox)
        weakref.finalize(self, connection.shards.finish_later, self.outbox.drain).atexit = False

    def pack(
        self, trajectory: Trajectory, policy_version: int, priority: float, steps: int | None
    ) -> Parcel:
        try:
            if not isinstance(trajectory, Mapping):
                raise RefusedError("A trajectory must be a dict of arrays by name.")
            codec = self._codec or Codec(signature_of(trajectory))
            arrays = codec.arrays(trajectory)
            steps = min(filter(None, map(len, arrays)), default=0) if steps is None else steps
            check_offer(steps, policy_version, priority)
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
            size=len(payload), steps=steps, policy_version=policy_version, priority=priority
        )
        return Parcel(payload, offer, size, codec.signature, isinstance(payload, memoryview))

    def _encode_large(
        self, codec: Codec, arrays: list[Array], size: int, steps: int
    ) -> bytes | memoryview:
        if self._raw_turns > 0 and self.outbox.is_invited_raw(size, steps):
            self._raw_turns -= 1
            return codec.encode_raw(arrays, self.outbox.spare())
        payload = codec.encode(arrays)
        self._raw_turns = _RAW_TURNS if size < _RATIO_WORTH_ZSTD * len(payload) else 0
        return payload

    async def add(self, parcel: Parcel, deadline: Deadline) -> None:
        outbox = self.outbox
        if outbox.try_add(parcel):
            return
        signature = to_wire(parcel.signature)
        outbox.connect(pb.WriteOpen(table=self.table, producer=self._producer, signature=signature))
        outbox.hurry()
        try:
            added = await outbox.changed.until(lambda: outbox.try_add(parcel), deadline.left())
        except RefusedError:
            if outbox.start_over():  # the next trajectory may well have another shape
                self._codec = None
            raise
        if not added:
            raise deadline.error(f"room to write to table {self.table!r}", outbox.reasons())
