"""Files that are either whole or absent, even after a crash."""

import os
from pathlib import Path


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def put_in_place(partial: Path, final: Path) -> None:
    """Gives a finished file, or a folder of files, its real name."""
    for path in (*(partial.iterdir() if partial.is_dir() else ()), partial):
        flush_to_disk(path)
    partial.replace(final)
    flush_to_disk(final.parent)


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    put_in_place(partial, path)
