"""Stores the newest policy weights, and limits how many clients download them at once."""

import asyncio
import contextlib
import time
import zlib
from collections.abc import AsyncIterator, Callable, Generator
from dataclasses import dataclass, field

from ..core.errors import RefusedError, format_bytes
from ..core.protocol import CHUNK_BYTES
from ..proto import replay_pb2 as pb

_OLDER_VERSIONS_KEPT = 2

_MAX_DOWNLOADS = 8
_GRACE_SECONDS = 1.0
_MIN_BYTES_PER_SECOND = 4e6
"""A download that falls below this rate continues, but no longer counts against the limit."""
_BYTES_OUT_PER_BYTE_IN = 0.25
"""The bytes of weights that a congested server sends for each byte of trajectories received."""
_POLL_SECONDS = 0.02


@dataclass(eq=False)
class _Download:
    started: float = field(default_factory=time.monotonic)
    chunks_sent: int = 0

    def speed(self) -> float:
        return (self.chunks_sent + 1) / (time.monotonic() - self.started + 1e-3)


@dataclass(eq=False)
class Version:
    header: pb.WeightsHeader
    chunks: list[bytes]
    downloads: set[_Download] = field(default_factory=set)


class WeightStore:
    """Keeps the newest version, up to two older ones being downloaded, and one upload."""

    def __init__(self, max_bytes: int) -> None:
        self.newest: Version | None = None
        self._max_bytes = max_bytes
        self._older: list[Version] = []
        self._uploading = asyncio.Lock()
        self._published = asyncio.Event()

    @property
    def version(self) -> int:
        return self.newest.header.version if self.newest else 0

    async def upload(self, messages: AsyncIterator[pb.WeightsChunk]) -> None:
        async with self._uploading:
            header = None
            chunks = list[bytes]()
            size = 0
            checksum = 0
            pending = bytearray()
            async for message in messages:
                if header is None:
                    header = pb.WeightsHeader()
                    header.CopyFrom(message.header)
                    self._check(header)
                data = message.data
                size += len(data)
                checksum = zlib.crc32(data, checksum)
                if size > header.size:
                    break
                pending += data
                if len(pending) >= CHUNK_BYTES // 2:
                    chunks.append(bytes(pending))
                    pending.clear()
            if header is None or (size, checksum) != (header.size, header.crc32):
                raise RefusedError("The weights do not match their size and checksum.")
            if header.version > self.version:
                self.install(Version(header, [*chunks, bytes(pending)]))

    def _check(self, header: pb.WeightsHeader) -> None:
        if header.size > self._max_bytes:
            raise RefusedError(
                f"Weights of {format_bytes(header.size)} are above the server's limit of "
                f"{format_bytes(self._max_bytes)}. Raise replay.max_weights_bytes."
            )
        is_resend = self.newest is not None and header == self.newest.header
        if header.version <= self.version and not is_resend:
            raise RefusedError(
                f"Weights version {header.version} is not above {self.version}, the server's "
                "newest. Versions start at 1 and only go up: is another learner publishing?"
            )

    def install(self, version: Version) -> None:
        if self.newest and self.newest.downloads:
            self._older.append(self.newest)
        self.newest = version
        if len(self._older) > _OLDER_VERSIONS_KEPT:
            # Discard the version with the slowest downloads, so that faster ones can finish.
            slowest = min(self._older, key=lambda v: max(d.speed() for d in v.downloads))
            self._older.remove(slowest)
            slowest.chunks.clear()
        self._published.set()
        self._published = asyncio.Event()

    async def wait_for_newer(self, version: int, seconds: float) -> pb.WeightsHeader | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.version <= version:
                    await self._published.wait()
        return self.newest.header if self.newest and self.version > version else None

    def download(self) -> Generator[pb.WeightsChunk]:
        """Yields the newest version's chunks, and starts over if that version is discarded."""
        while version := self.newest:
            download = _Download()
            count = len(version.chunks)
            version.downloads.add(download)
            try:
                while download.chunks_sent < len(version.chunks):
                    header = None if download.chunks_sent else version.header
                    yield pb.WeightsChunk(header=header, data=version.chunks[download.chunks_sent])
                    download.chunks_sent += 1
            finally:
                version.downloads.remove(download)
                if not version.downloads and version in self._older:
                    self._older.remove(version)
            if download.chunks_sent == count:
                return


class DownloadLimiter:
    """Admits a few downloads at a time, in order, and throttles them under congestion.

    A thousand at once would take the writers' bandwidth, and each would hold buffers meanwhile.
    """

    def __init__(self, is_congested: Callable[[], bool], bytes_received: Callable[[], int]) -> None:
        self._is_congested = is_congested
        self._bytes_received = bytes_received
        self._free = asyncio.Semaphore(_MAX_DOWNLOADS)
        self._queue = asyncio.Lock()
        self._next_allowance = 0.0

    @property
    def would_wait(self) -> bool:
        return self._free.locked() or self._queue.locked() or self._is_throttled()

    def _allowance(self) -> float:
        """Returns the bytes allowed so far. It also grows with time, in case writers stall."""
        by_time = time.monotonic() * _MIN_BYTES_PER_SECOND
        return by_time + self._bytes_received() * _BYTES_OUT_PER_BYTE_IN

    def _is_throttled(self) -> bool:
        return self._is_congested() and self._allowance() < self._next_allowance

    @contextlib.asynccontextmanager
    async def take(self, size: int) -> AsyncIterator[Callable[[], None]]:
        """Admits a download of `size` bytes. Yields a function to call before each chunk."""
        async with self._queue:
            while self._is_throttled():
                await asyncio.sleep(_POLL_SECONDS)
            await self._free.acquire()
            allowance = self._allowance()
            # Unused allowance is capped, and downloads made without congestion leave no debt.
            spent = max(self._next_allowance, allowance - _MAX_DOWNLOADS * size)
            self._next_allowance = min(allowance, spent) + size
        loop = asyncio.get_running_loop()
        due = loop.time() + _GRACE_SECONDS
        is_held = True

        def release() -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                self._free.release()

        timer = loop.call_at(due, release)

        def note_chunk() -> None:
            nonlocal due, timer
            timer.cancel()
            due += CHUNK_BYTES / _MIN_BYTES_PER_SECOND
            timer = loop.call_at(due, release)

        try:
            yield note_chunk
        finally:
            timer.cancel()
            release()
