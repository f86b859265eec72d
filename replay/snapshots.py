"""A folder of snapshots: when they are written, which are kept, and which one is restored."""

import asyncio
import fcntl
import logging
import math
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..core.errors import ConfigError, CorruptError, HeadraceError
from ..core.files import flush_to_disk, write_in_slices
from ..core.stopping import POLL_SECONDS, Stop, saving
from . import snapshot_format
from .state import State

log = logging.getLogger(__name__)

_KEPT = 2
_PAUSE_FOR_A_SNAPSHOT = 10
"""A snapshot counts as recent for this many times as long as it took to write."""
# The event loop gathers this much at a time, and a thread writes it.
_SLICE_BYTES = 2_000_000
_SLICE_PIECES = 2_000


class Snapshots:
    def __init__(self, folder: Path, state: State) -> None:
        self._folder = folder
        self._state = state
        self._writing: asyncio.Task[None] | None = None
        self._last_tried = time.monotonic()
        self._recent_until = -math.inf
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            why = "another server uses it" if isinstance(error, BlockingIOError) else error.strerror
            raise ConfigError(
                f"Cannot keep snapshots in {folder}: {why}. Change replay.snapshot_dir."
            ) from None

    def _files(self, suffix: str = "") -> list[Path]:
        return sorted(self._folder.glob(f"{'[0-9]' * 10}.snapshot{suffix}"))

    def restore(self) -> None:
        files = self._files()
        damaged = []
        for path in reversed(files):
            try:
                snapshot_format.verify(path)
            except (CorruptError, OSError) as error:
                log.warning("Snapshot %s is damaged: %s.", path, error)
                damaged.append(path)
                continue
            snapshot_format.load(path, self._state)
            log.info("Restored %s.", path)
            for bad in damaged:  # so that it never counts as one of those that are kept
                bad.rename(bad.with_name(f"{bad.name}.damaged"))
            return
        if files:
            raise HeadraceError(
                f"Every snapshot in {self._folder} is damaged. Move them away to start empty."
            )

    async def save_every(self, seconds: float, stop: Stop) -> None:
        """Saves whenever there has been no snapshot for `seconds`, until the request to stop."""
        while not stop:
            await asyncio.sleep(min(seconds, POLL_SECONDS))
            if time.monotonic() >= self._last_tried + seconds and not stop:
                await asyncio.wait([self._begin()])

    async def save_unless_recent(self, seconds: float) -> bool:
        """Returns false if the snapshot is not yet written after `seconds`. It goes on then."""
        if time.monotonic() < self._recent_until:
            return True
        done, _ = await asyncio.wait([writing := self._begin()], timeout=seconds)
        if done:
            writing.result()
        return bool(done)

    async def save_last(self) -> None:
        if self._writing:
            await asyncio.wait([self._writing])
        await self._save()

    def _begin(self) -> asyncio.Task[None]:
        """Returns the snapshot that is being written, which it starts if there is none."""
        if not self._writing or self._writing.done():
            self._writing = asyncio.create_task(self._save())
            self._writing.add_done_callback(_log_failure)
        return self._writing

    async def _save(self) -> None:
        started = time.monotonic()
        number = max((int(path.name[:10]) for path in self._files("*")), default=0) + 1
        partial = self._folder / "snapshot.partial"
        try:
            with saving(f"the snapshot in {self._folder}"):
                with partial.open("wb") as file:
                    pieces = snapshot_format.dump(self._state)
                    checksum = 0
                    while gathered := _gather(pieces):
                        checksum = await asyncio.to_thread(_write, file, gathered, checksum)
                    file.write(snapshot_format.CHECKSUM.pack(checksum))
                await asyncio.to_thread(self._finish, partial, number)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise HeadraceError(
                f"Cannot write a snapshot in {self._folder}: {error.strerror}. "
                "Earlier ones are untouched."
            ) from None
        finally:
            self._last_tried = now = time.monotonic()
        self._recent_until = now + _PAUSE_FOR_A_SNAPSHOT * (now - started)

    def _finish(self, partial: Path, number: int) -> None:
        flush_to_disk(partial)
        partial.rename(self._folder / f"{number:010}.snapshot")
        flush_to_disk(self._folder)  # before any predecessor is removed
        for old in self._files()[:-_KEPT]:
            old.unlink()


def _log_failure(writing: asyncio.Task[None]) -> None:
    if not writing.cancelled() and (error := writing.exception()):
        log.error("%s", error)


def _gather(pieces: Iterator[bytes]) -> list[bytes]:
    gathered = []
    size = 0
    for piece in pieces:
        gathered.append(piece)
        size += len(piece)
        if size >= _SLICE_BYTES or len(gathered) >= _SLICE_PIECES:
            break
    return gathered


def _write(file: BinaryIO, pieces: list[bytes], checksum: int) -> int:
    data = b"".join(pieces)
    write_in_slices(file, data)
    return zlib.crc32(data, checksum)
