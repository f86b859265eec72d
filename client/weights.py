"""Publishes weights to every shard, and fetches them from any one."""

import asyncio
import io
import random
import zlib
from collections.abc import Iterator, Mapping

from ..core.errors import HeadraceError, RefusedError
from ..core.protocol import CHUNK_BYTES, MAX_REQUEST_BYTES, check_integer
from ..proto import replay_pb2 as pb
from .deadline import Deadline, Signal
from .results import Weights
from .shards import CALL_ERRORS, RETRY_SECONDS, STRAGGLER_SECONDS, Shard, Shards

_CHECK_SECONDS = 1.0
"""A publisher checks this often for a shard that has lost the weights."""
_SECONDS_PER_SHARD = 2.0
"""A fetch waits this long on one of several shards before it tries the next."""


class Publisher:
    """Uploads the newest weights to every shard that lacks them, until the client closes."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._header = pb.WeightsHeader()
        self._data = b""
        self._changed = Signal()
        self._tasks: dict[Shard, asyncio.Task[None]] = {}
        self._stored: dict[Shard, pb.WeightsHeader] = {}
        self._failures: dict[Shard, str] = {}
        self._refusal: HeadraceError | None = None
        self._started = False

    async def publish(
        self, data: bytes, version: int, metadata: Mapping[str, str], deadline: Deadline
    ) -> None:
        check_integer("A weights version", version, lowest=1)
        if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
            raise RefusedError("The keys and values of metadata must be strings.")
        checksum = await asyncio.to_thread(zlib.crc32, data)
        self._shards.check_open()  # it may have closed during that wait
        header = pb.WeightsHeader(
            version=version, size=len(data), crc32=checksum, metadata=metadata
        )
        if header.ByteSize() > MAX_REQUEST_BYTES // 4:
            raise RefusedError("The metadata of weights may be 64 KiB at most.")
        earlier = self._header, self._data
        self._header = header
        self._data = data
        self._refusal = None
        self._changed.notify()
        if not self._started:
            self._started = True
            self._shards.listen(self._follow_shards)

        def has_it(shard: Shard) -> bool:
            if self._refusal:
                raise self._refusal
            stored = self._stored.get(shard)
            return stored is header or (stored is not None and stored.version > version > newest)

        def is_stored() -> bool:
            self._shards.check_open()
            return any(map(has_it, tasks))

        newest = earlier[0].version
        tasks = self._tasks
        try:
            if not await self._changed.until(is_stored, deadline.left()):
                reasons = [self._failures.get(s, s.no_answer) for s in tasks]
                raise deadline.error(
                    "a server to store the weights", reasons or self._shards.unresolved
                )
            await self._changed.until(
                lambda: all(has_it(shard) or shard in self._failures for shard in tasks),
                min(STRAGGLER_SECONDS, deadline.left()),
            )
        except RefusedError:
            if self._header is header:
                self._header, self._data = earlier
            raise

    def _follow_shards(self) -> None:
        self._changed.notify()
        for shard in self._tasks.keys() - set(self._shards.known):
            self._tasks.pop(shard).cancel()
            self._stored.pop(shard, None)
            self._failures.pop(shard, None)
        for shard in self._shards.known:
            if shard not in self._tasks:
                self._tasks[shard] = asyncio.create_task(self._keep_in_sync(shard))

    async def _keep_in_sync(self, shard: Shard) -> None:
        while True:
            header = self._header
            data = self._data
            try:
                await self._upload_if_missing(shard, header, data)
                self._failures.pop(shard, None)
            except CALL_ERRORS as error:
                try:
                    self._failures[shard] = shard.describe_failure(error)
                except HeadraceError as refusal:
                    if header is self._header:
                        self._refusal = refusal
            del data
            self._changed.notify()
            await self._wait_for_other_than(
                header, RETRY_SECONDS if shard in self._failures else _CHECK_SECONDS
            )

    async def _wait_for_other_than(self, header: pb.WeightsHeader, seconds: float) -> None:
        await self._changed.until(lambda: self._header is not header, seconds)

    async def _upload_if_missing(self, shard: Shard, header: pb.WeightsHeader, data: bytes) -> None:
        if not header.version:
            return
        if self._stored.get(shard) is header or shard in self._failures:
            stats = await shard.stub.GetStats(pb.GetStatsRequest(), metadata=shard.metadata)
            if self._stored.get(shard) is header and stats.weights_version >= header.version:
                return
        await shard.stub.PublishWeights(_chunks(header, data), metadata=shard.metadata)
        self._stored[shard] = header


def _chunks(header: pb.WeightsHeader, data: bytes) -> Iterator[pb.WeightsChunk]:
    yield pb.WeightsChunk(header=header)
    for start in range(0, len(data), CHUNK_BYTES):
        yield pb.WeightsChunk(data=data[start : start + CHUNK_BYTES])


class Fetcher:
    """Downloads weights from a random shard while that works, so that clients spread out."""

    def __init__(self, shards: Shards, header_only: bool = False) -> None:
        self._shards = shards
        self._header_only = header_only
        self._turn = random.getrandbits(16)

    async def fetch(self, newer_than: int, deadline: Deadline) -> Weights:
        awaited = f"weights newer than version {newer_than}" if newer_than else "weights"
        reasons: dict[Shard, str] = {}
        if not newer_than and len(await self._shards.resolved(deadline, awaited)) > 1:
            await self._switch_to_newest(deadline, awaited)
        while True:
            known = await self._shards.resolved(deadline, awaited)
            shard = known[self._turn % len(known)]
            wait = deadline.left()
            if len(known) > 1:
                wait = min(wait, _SECONDS_PER_SHARD, deadline.seconds / (len(known) + 1))
            try:
                if weights := await _download(shard, newer_than, wait, deadline, self._header_only):
                    return weights
                reasons[shard] = "none were published"
            except CALL_ERRORS as error:
                reasons[shard] = shard.describe_failure(error)
                await asyncio.sleep(min(RETRY_SECONDS / len(known), deadline.left()))
            except TimeoutError:
                reasons[shard] = shard.no_answer
            except asyncio.CancelledError:
                # A shard that DNS no longer lists is closed, which cancels its calls.
                self._shards.check_open()
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
            self._turn += 1
            if not deadline.left():
                raise deadline.error(awaited, reasons.values())

    async def _switch_to_newest(self, deadline: Deadline, awaited: str) -> None:
        """Switches to the shard with the newest weights.

        A shard that was restored after the publisher left may never catch up.
        """

        request = pb.GetStatsRequest()
        stats = await self._shards.call_all(lambda s: s.stub.GetStats, request, deadline, awaited)
        shuffled = random.sample(list(stats), len(stats))  # so that ties spread the load
        newest = max(shuffled, key=lambda shard: stats[shard].weights_version)
        if newest in self._shards.known:
            self._turn = self._shards.known.index(newest)


async def _download(
    shard: Shard, newer_than: int, wait: float, limit: Deadline, header_only: bool
) -> Weights | None:
    wait = min(wait, 60)
    request = pb.GetWeightsRequest(
        newer_than=max(newer_than, 0), wait_seconds=wait, header_only=header_only
    )
    call = shard.stub.GetWeights(request, metadata=shard.metadata, timeout=limit.for_rpc())
    header = None
    buffer = io.BytesIO()
    checksum = 0
    try:
        # A frozen shard must not use up the time that another shard could have had.
        async with asyncio.timeout(wait + STRAGGLER_SECONDS) as first_answer:
            async for chunk in call:
                first_answer.reschedule(None)
                if chunk.HasField("header"):
                    header = chunk.header
                    if header_only:
                        return Weights(
                            version=header.version, data=b"", metadata=dict(header.metadata)
                        )
                    buffer = io.BytesIO()
                    checksum = 0
                data = chunk.data
                buffer.write(data)
                checksum = zlib.crc32(data, checksum)
    finally:
        call.cancel()
    if header is None:
        return None
    if (buffer.tell(), checksum) != (header.size, header.crc32):
        raise HeadraceError(f"The weights from {shard.address} do not match their checksum.")
    return Weights(version=header.version, data=buffer.getvalue(), metadata=dict(header.metadata))
