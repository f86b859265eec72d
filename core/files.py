"""Files that are either whole or absent, even after a crash."""

import concurrent.futures
import contextlib
import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .stopping import note_progress, saving

PARTIAL = ".headrace-partial"
"""Is in the name of a file that is still being written. No user's file is called so."""
_SLICE_BYTES = 1 << 20
_MOST_UNSYNCED_BYTES = 32 << 20
"""A sync shows no progress while it runs, so one must not have more to do than this."""


def flush_to_disk(*paths: Path) -> None:
    """Syncs files and folders side by side, so that a slow disk is waited for only once."""

    def sync(path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        note_progress()

    with concurrent.futures.ThreadPoolExecutor(len(paths)) as threads:
        list(threads.map(sync, paths))


def write_in_slices(file: BinaryIO, data: bytes) -> None:
    """Writes `data` so that a process that was asked to stop can see the write progress."""
    for start in range(0, len(data), _SLICE_BYTES):
        before = file.tell()
        file.write(memoryview(data)[start : start + _SLICE_BYTES])
        if file.tell() // _MOST_UNSYNCED_BYTES > before // _MOST_UNSYNCED_BYTES:
            os.fsync(file.fileno())
        note_progress()


@contextlib.contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Locks a folder or file. Unless it waits, it raises BlockingIOError if that is taken."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def unused_name(path: Path) -> Path:
    """Returns `path`, or if something is there, the first free one of `path-2`, `path-3`, ..."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the path into the errors that lack one, as those of a full disk do."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` if the block ends well.

    After a power cut, `path` is the old file or the new one. It keeps its permissions.
    """
    partial = path.with_stem(path.stem + PARTIAL)
    try:
        with naming(path):
            yield partial
            with saving(str(path)):
                with contextlib.suppress(OSError):  # it is new, or the file system has none
                    shutil.copymode(path, partial)
                flush_to_disk(partial)
                partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, text: str, mode: int = 0o666) -> None:
    """Replaces the file. If it is new, it gets the permissions `mode`, less the umask."""
    with replacing(path) as partial:
        partial.touch(mode)
        partial.write_bytes(text.encode(errors="backslashreplace"))  # a path may not be UTF-8


def append_line(path: Path, line: str) -> None:
    append_bytes(path, f"{line}\n".encode())


def append_bytes(path: Path, data: bytes) -> None:
    """Appends all of the data or none of it."""
    with naming(path), path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise
