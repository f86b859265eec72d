"""Stores a run folder on object storage, as a plain copy of its files. It needs fsspec.

Objects cannot be renamed or appended to, so all work is done on a local copy. A checkpoint is whole
once its list of checksums is there: that is uploaded last, and deleted first.
"""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from ..core.credentials import SECRETS, mask
from ..core.errors import ConfigError
from ..core.files import PARTIAL, atomic_path, locked, write_atomically
from ..core.imports import require_extra
from .checkpoints import is_whole, new_partial, remove_checkpoint_files
from .folder import (
    CHECKPOINT_FILES,
    CHECKPOINTS,
    CONFIG,
    EVENTS,
    SNAPSHOTS,
    STATE,
    SUMS,
    VIDEOS,
    is_run_file,
    run_files_in,
)

OWNER = "owner"
"""This file names the copy that may write. Objects have no locks, so the newest learner wins."""
_BLOCK_BYTES = 5 << 20
"""This is the smallest part that S3 accepts. An upload reports progress once for each block."""
_FETCH_ATTEMPTS = 4
_SMB_PORT = 445


def is_url(location: object) -> bool:
    return isinstance(location, str) and bool(re.match(r"[a-z][a-z0-9+]+://", location))


def checkpoint_of(name: str) -> str | None:
    """Returns the folder of the checkpoint that a file belongs to, if it belongs to one."""
    is_checkpoint_file = name.startswith(f"{CHECKPOINTS}/") and is_run_file(name)
    return name.rpartition("/")[0] if is_checkpoint_file else None


def whole_checkpoints(names: Iterable[str]) -> list[str]:
    """Returns the checkpoints in a store's listing whose upload is complete, oldest first."""
    return sorted(filter(None, (checkpoint_of(name) for name in names if name.endswith(SUMS))))


class Store:
    """A store wraps an fsspec location. Names are relative to the run, and errors are OSErrors."""

    def __init__(self, url: str) -> None:
        require_extra("s3", "fsspec")
        if url.startswith("s3://"):
            require_extra("s3", "s3fs")
        self._location = url.rstrip("/")
        self.url: str = mask(self._location)
        """This URL is for messages, and has its password masked."""
        try:
            with self.explaining():
                self.reconnect()
        except (ImportError, ValueError) as error:
            raise ConfigError(f"Cannot open {self.url}: {error}") from None

    def reconnect(self) -> None:
        """Opens the store again, since some, such as sftp, never repair a broken connection."""
        from fsspec import AbstractFileSystem
        from fsspec.core import url_to_fs

        with _as_os_error(ImportError, ValueError):
            files, self._root = url_to_fs(self._location, skip_instance_cache=True)
        files.dircache.use_listings_cache = False
        self._files: Any = files
        self._has_folders = not files.async_impl  # all of fsspec's buckets are asynchronous
        self._can_rename = self._has_folders and type(files).mv is not AbstractFileSystem.mv

    def local_copy(self, purpose: str) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        parts = re.split(r":?/+", self.url.replace(":***@", "@"))
        return cache.absolute().joinpath("headrace", purpose, *(p for p in parts if p.strip(".")))

    def names(self) -> list[str]:
        with _as_os_error():
            options = {"on_error": _raise_unless_missing} if self._has_folders else {}
            found = self._files.find(self._root, **options)
            names = [PurePosixPath(each).relative_to(self._root) for each in found]
        return [str(name) for name in names if name.parts and ".." not in name.parts]

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            return bytes(self._files.cat_file(f"{self._root}/{name}"))
        return None

    def download(self, name: str, path: Path) -> None:
        """Copies a file in one request, so that it may be replaced in the store meanwhile."""
        path.parent.mkdir(parents=True, exist_ok=True)
        options = {"max_concurrency": 1} if "s3" in self._files.protocol else {}
        with _as_os_error(), atomic_path(path) as partial:
            self._files.get_file(f"{self._root}/{name}", str(partial), **options)

    def upload(
        self, source: BinaryIO, name: str, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        """Replaces a file in the store. A failure, even in `on_progress`, leaves the old file."""
        path = f"{self._root}/{name}"
        target = path + PARTIAL if self._can_rename else path
        with _as_os_error():
            if self._has_folders:
                self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
            with self._files.open(target, "wb", block_size=_BLOCK_BYTES) as file:
                try:
                    while block := source.read(_BLOCK_BYTES):
                        file.write(block)
                        on_progress()
                except BaseException:
                    if not self._has_folders:  # closing it would publish what has been written
                        file.closed = True
                        file.discard()
                    raise
            if self._can_rename:
                self._rename_over(target, path)

    def _rename_over(self, source: str, target: str) -> None:
        if self._files.protocol != "smb":
            self._files.mv(source, target)
            return
        import smbclient  # fsspec's own `mv` refuses to replace a file there

        paths = (f"//{self._files.host}{path}".replace("/", "\\") for path in (source, target))
        smbclient.replace(*paths, port=self._files.port or _SMB_PORT)

    def delete(self, name: str) -> None:
        path = f"{self._root}/{name}"
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            self._files.rm_file(path)
        if self._has_folders and checkpoint_of(name):
            with contextlib.suppress(OSError), _as_os_error():  # unless it still has files
                self._files.rmdir(path.rpartition("/")[0])

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns an OSError in the block into a ConfigError that says what to check."""
        try:
            yield
        except OSError as error:
            advice = "Check the URL, and that you may use it"
            if self.url.startswith("s3://"):
                advice = (
                    "Check the bucket, AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY"
                )
            raise ConfigError(f"Cannot use {self.url}: {error}. {advice}.") from None


def _raise_unless_missing(error: OSError) -> None:
    """Keeps fsspec from listing a folder that it cannot read as an empty one."""
    if not _is_missing(error):
        raise error


def _is_missing(error: Exception) -> bool:
    """Checks the errno too, since the SMB library's errors are not FileNotFoundErrors."""
    return isinstance(error, FileNotFoundError) or getattr(error, "errno", 0) == errno.ENOENT


@contextlib.contextmanager
def _as_os_error(*others: type[Exception]) -> Iterator[None]:
    """Turns the errors of each store's own library into OSErrors, except those in `others`."""
    try:
        yield
    except Exception as error:
        if _is_missing(error):
            raise FileNotFoundError(str(error)) from error
        if isinstance(error, (OSError, *others)):
            raise
        raise OSError(f"{type(error).__name__}: {error}") from error


def fetch(store: Store, folder: Path, weights: bool = True, everything: bool = False) -> list[str]:
    """Updates the run's files in `folder` to match the store, and returns the store's listing.

    Without `weights`, it fetches only each checkpoint's state. `everything` adds what only training
    needs, and the files that a user's logger may append to.
    """
    for _ in range(_FETCH_ATTEMPTS):  # a live run may prune a checkpoint while it is being read
        names = store.names()
        _check_is_run(store, names)
        stored = whole_checkpoints(names)
        are_fetched = [_fetch_checkpoint(store, folder, each, weights) for each in stored]
        if all(are_fetched):
            break
    for name in run_files_in(folder):
        if checkpoint := checkpoint_of(name):
            if checkpoint not in stored:
                remove_checkpoint_files(folder / checkpoint)
        elif name not in names:
            (folder / name).unlink()
    # A subfolder with its own settings is another run, which has its own copy.
    other_runs = [name.removesuffix(CONFIG) for name in names if name.endswith(f"/{CONFIG}")]
    not_copied = (f"{CHECKPOINTS}/", *other_runs)
    for name in names:
        is_read = is_run_file(name) and not name.startswith((SNAPSHOTS, VIDEOS, EVENTS))
        is_skipped = name == OWNER or name.startswith(not_copied) or PARTIAL in name
        if (is_read or everything) and not is_skipped:
            with contextlib.suppress(FileNotFoundError):  # the run may be going on
                store.download(name, folder / name)
    secrets = store.local_copy("train") / SECRETS  # they are never uploaded
    if secrets.exists() and secrets.parent != folder:
        write_atomically(folder / SECRETS, secrets.read_text(), mode=0o600)
    return names


def _check_is_run(store: Store, names: list[str]) -> None:
    others = (n for n in names if not (is_run_file(n) or n.startswith(OWNER) or PARTIAL in n))
    if CONFIG not in names and any(others):
        raise ConfigError(f"{store.url} holds other files than a run's. Name another place.")


def is_in_both(store: Store, folder: Path, checkpoint: str) -> bool:
    """Returns whether a checkpoint has the same checksums locally and in the store."""
    sums = folder / checkpoint / SUMS
    return sums.exists() and sums.read_bytes() == store.read(f"{checkpoint}/{SUMS}")


def _fetch_checkpoint(store: Store, folder: Path, checkpoint: str, weights: bool) -> bool:
    """Returns whether the checkpoint arrived whole. A damaged one is kept, to be reported."""
    path = folder / checkpoint
    if is_in_both(store, folder, checkpoint) and (not weights or is_whole(path)):
        return True
    partial = new_partial(folder)
    try:
        for name in CHECKPOINT_FILES if weights else [STATE]:
            store.download(f"{checkpoint}/{name}", partial / name)
        remove_checkpoint_files(path)
        if path.exists():  # the user has put a file there
            for file in sorted(partial.iterdir(), key=lambda file: file.name == SUMS):
                file.rename(path / file.name)
        else:
            partial.rename(path)
    except FileNotFoundError:
        return False
    finally:
        remove_checkpoint_files(partial)
    return not weights or is_whole(path)


def readable(location: str | os.PathLike[str], weights: bool = True) -> Path:
    """Returns a run's folder, or for a URL, an up-to-date copy of it."""
    if not is_url(location):
        return Path(location)
    store = Store(str(location))
    folder = store.local_copy("read")
    with store.explaining():
        if not store.names():
            raise ConfigError(f"There is no run in {store.url}.")
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, wait=True):
            fetch(store, folder, weights)
    return folder
