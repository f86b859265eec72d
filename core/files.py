"""Writes files so that they are either whole or absent, even after a crash."""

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
"""This marker is in the name of a file that is still being written, and in no user's file."""
_SLICE_BYTES = 1 << 20
_MAX_UNSYNCED_BYTES = 32 << 20
"""An fsync shows no progress while it runs, so each has at most this much to write."""


def flush_to_disk(*paths: Path) -> None:
    """Syncs files and folders in parallel, so that a slow disk is waited for only once."""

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
        if file.tell() // _MAX_UNSYNCED_BYTES > before // _MAX_UNSYNCED_BYTES:
            os.fsync(file.fileno())
        note_progress()


@contextlib.contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Locks a folder or file. Without `wait`, it raises BlockingIOError if the lock is held."""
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
def adding_path_to_errors(path: Path) -> Iterator[None]:
    """Adds the path to any OSError that lacks one, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `path` if the block succeeds.

    After a power cut, `path` is either the old file or the new one. It keeps its permissions.
    """
    partial = path.with_stem(path.stem + PARTIAL)
    try:
        with adding_path_to_errors(path):
            yield partial
            with saving(str(path)):
                with contextlib.suppress(OSError):  # the file is new, or modes are unsupported
                    shutil.copymode(path, partial)
                flush_to_disk(partial)
                partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str, mode: int = 0o666) -> None:
    """Replaces the file atomically. A new one gets the permissions `mode`, less the umask."""
    with atomic_path(path) as partial:
        partial.touch(mode)
        partial.write_bytes(text.encode(errors="backslashreplace"))  # a path may not be UTF-8


def append_line(path: Path, line: str) -> None:
    append_bytes(path, f"{line}\n".encode())


def append_bytes(path: Path, data: bytes) -> None:
    """Appends all of the data or none of it."""
    with adding_path_to_errors(path), path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise
