"""A run folder on object storage, as a plain copy of its files. Needs fsspec.

Objects cannot be renamed or appended to, so all work is done on a local copy. A checkpoint is whole
once its list of checksums is there: that is uploaded last, and deleted first.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from ..core.errors import ConfigError
from ..core.extras import require_extra
from ..core.files import replacing
from .folder import CHECKPOINTS, CONFIG, SNAPSHOTS, SUMS, VIDEOS

OWNER = "owner"
"""Names the copy that may write. Objects have no locks, so the newest learner wins."""


def is_url(location: object) -> bool:
    return isinstance(location, str) and bool(re.match(r"[a-z][a-z0-9+]+://", location))


def checkpoint_of(name: str) -> str | None:
    """The folder of the checkpoint that a file belongs to."""
    return name.rpartition("/")[0] if name.startswith(f"{CHECKPOINTS}/") else None


class Store:
    """Files go by their path in the run folder. Every failure is an OSError."""

    def __init__(self, url: str) -> None:
        require_extra("s3", "fsspec", *["s3fs"] * url.startswith("s3://"))
        from fsspec.core import url_to_fs

        self.url = url.rstrip("/")
        try:
            self._files, self._root = url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"Cannot open {url}: {error}") from None

    def local_copy(self, purpose: str) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        parts = (part for part in re.split(r":?/+", self.url) if part not in (".", ".."))
        return cache.absolute().joinpath("headrace", purpose, *parts)

    def names(self) -> list[str]:
        with _as_os_error():
            found = (PurePosixPath(each) for each in self._files.find(self._root))
            names = [each.relative_to(self._root) for each in found]
        return [str(name) for name in names if name.parts and ".." not in name.parts]

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            return bytes(self._files.cat_file(f"{self._root}/{name}"))
        return None

    def download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        remote = f"{self._root}/{name}"
        with _as_os_error(), self._files.open(remote) as source, replacing(path) as file:
            shutil.copyfileobj(source, file)

    def upload(self, source: BinaryIO, name: str) -> None:
        path = f"{self._root}/{name}"
        with _as_os_error():
            if self._files.root_marker:  # it has real folders, as buckets do not
                self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
            with self._files.open(path, "wb") as file:
                shutil.copyfileobj(source, file)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            self._files.rm_file(f"{self._root}/{name}")

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"Cannot use {self.url}: {error}. Check the bucket, and for S3, AWS_ENDPOINT_URL, "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from None


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # each store's library has errors of its own
        raise OSError(f"{type(error).__name__}: {error}") from error


def fetch(store: Store, folder: Path, weights: bool = True, everything: bool = False) -> None:
    """Makes `folder` a copy of the run, less the checkpoints that are not whole.

    `everything` adds what only training needs, or adds to.
    """
    names = store.names()
    if names and CONFIG not in names and not any(name.startswith(OWNER) for name in names):
        raise ConfigError(f"{store.url} holds other files than a run's. Name another place.")
    whole = {checkpoint_of(name) for name in names if name.endswith(f"/{SUMS}")} - {None}
    for path in folder.glob(f"{CHECKPOINTS}/*"):
        if f"{CHECKPOINTS}/{path.name}" not in whole:
            shutil.rmtree(path)
    for name in names:
        is_extra = name.startswith((f"{SNAPSHOTS}/", f"{VIDEOS}/", "events."))
        if not checkpoint_of(name) and (everything or not is_extra):
            with contextlib.suppress(FileNotFoundError):  # the run may be going on
                store.download(name, folder / name)
    for checkpoint in sorted(filter(None, whole)):
        own = [name for name in names if checkpoint_of(name) == checkpoint]
        _fetch_checkpoint(store, folder, checkpoint, own, weights)


def is_in_both(store: Store, folder: Path, checkpoint: str) -> bool:
    sums = folder / checkpoint / SUMS
    return sums.exists() and sums.read_bytes() == store.read(f"{checkpoint}/{SUMS}")


def _fetch_checkpoint(
    store: Store, folder: Path, checkpoint: str, names: list[str], weights: bool
) -> None:
    if is_in_both(store, folder, checkpoint):
        return
    (folder / checkpoint / SUMS).unlink(missing_ok=True)
    try:
        for name in sorted(names, key=lambda name: name.endswith(SUMS)):
            if weights or name.endswith(".json"):
                store.download(name, folder / name)
    except FileNotFoundError:  # it was pruned meanwhile
        shutil.rmtree(folder / checkpoint, ignore_errors=True)


def readable(location: str | os.PathLike[str], weights: bool = True) -> Path:
    """A run's folder, or for a URL, an up-to-date copy of it."""
    if not is_url(location):
        return Path(location)
    store = Store(str(location))
    folder = store.local_copy("read")
    with store.explaining():
        if not (names := set(store.names())):
            raise ConfigError(f"There is no run in {store.url}.")
        for path in folder.glob("*"):  # of an earlier run in the same place
            if path.is_file() and path.name not in names:
                path.unlink()
        fetch(store, folder, weights)
    return folder
