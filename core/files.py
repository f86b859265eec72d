"""Files that are either whole or absent, even after a crash."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if another process has the folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def put_in_place(partial: Path, final: Path) -> None:
    """Gives a finished file, or a folder of files, its real name."""
    for path in (*(partial.iterdir() if partial.is_dir() else ()), partial):
        flush_to_disk(path)
    partial.replace(final)
    flush_to_disk(final.parent)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the path into the errors that lack one, as those of a full disk do."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends well, and is otherwise removed."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with naming(path):
            with partial.open("wb") as file:
                yield file
            put_in_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # a path may not be UTF-8


def append_line(path: Path, line: str) -> None:
    """Appends all of the line or none of it."""
    with naming(path), path.open("ab", buffering=0) as file:
        size = file.tell()
        rest = f"{line}\n".encode()
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(size)
            raise
