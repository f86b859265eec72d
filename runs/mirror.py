"""Keeps a run folder on object storage in sync with the local copy that a run trains in.

The store's `owner` file holds the token of the learner that may write. While the local copy may
hold something that the store lacks, it has an `owner` file too, with a token on each line. The copy
is the newer of the two as long as the store's token is one of those.
"""

import concurrent.futures
import contextlib
import io
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from ..core.credentials import SECRETS
from ..core.errors import ConfigError, HeadraceError
from ..core.files import PARTIAL, locked, unused_name, write_atomically
from ..core.stopping import POLL_SECONDS, Ending, Stop
from .checkpoints import is_whole
from .folder import (
    CHECKPOINT_FILES,
    CHECKPOINTS,
    CONFIG,
    LIVE,
    REPLACED,
    SNAPSHOTS,
    SUMS,
    checkpoints_by_steps,
    checkpoints_in,
    is_run_file,
)
from .remote import OWNER, Store, checkpoint_of, fetch, is_in_both, whole_checkpoints

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25
_LOG_SECONDS = 10.0
_PAUSE_FACTOR = 10
"""An upload is followed by a pause this many times as long, since logs are always sent whole."""
_LAST_UPLOAD_SECONDS = 120.0
"""The last upload is given up once it has made no progress for this long."""
_REFUSED_SECONDS = 20.0
"""This shorter limit applies if the store refuses our credentials. It allows for a renewal."""
_RETRY_SECONDS = 2.0
_STAND_IN = f"{CHECKPOINTS}/{REPLACED}"
_LOCK_SUFFIX = ".lock"
"""A local copy is locked through a folder beside it, whose name has this suffix."""
_NEVER_SENT = (OWNER, LIVE, SECRETS, f"{SNAPSHOTS}/lock")

Stamp = tuple[int, int]
"""A stamp is a file's modification time and its size."""


class TakenOverError(HeadraceError):
    pass


class Mirror:
    """A mirror uploads what a run writes. It deletes only pruned checkpoints and snapshots."""

    def __init__(self, store: Store, folder: Path, resume: bool = False) -> None:
        """Prepares `folder` for training, by fetching the store unless the folder is newer."""
        self._last_progress = time.monotonic()
        """This is the last time that an upload got further than any attempt before it."""
        self._is_closing = False
        self._is_closed = False
        self._store = store
        self._folder = folder
        self._token = secrets.token_hex(16)
        self._earlier_owner = self._stored_owner()
        self._is_claimed = False
        self._lock = threading.Lock()
        self._furthest_offsets: dict[str, int] = {}
        self._is_last = False
        names = store.names()
        is_newer = self._is_newer(whole_checkpoints(names), resume)
        if not is_newer:
            self._set_aside_unsent_work()
            names = fetch(store, folder, everything=True)
        self._first_stamps = stamps = self._stamps()
        self._sent: dict[str, Stamp | None] = {
            name: None if is_newer and is_run_file(name) else stamps.get(name)
            for name in names
            if not checkpoint_of(name)
        }
        """Each file in the store maps to the stamp of the local file that it equals, if known."""
        self._checkpoints = {
            checkpoint: store.read(f"{checkpoint}/{SUMS}")
            for checkpoint in set(filter(None, map(checkpoint_of, names)))
        }
        """Each checkpoint in the store maps to its checksums, or to None if it is incomplete."""

    def _stored_owner(self) -> str:
        return (self._store.read(OWNER) or b"").decode(errors="replace")

    def _is_newer(self, stored: list[str], resume: bool) -> bool:
        """Returns whether the run goes on from the copy, rather than from the store."""
        local = checkpoints_by_steps(self._folder)
        newest = next(
            (_checkpoint_name(steps) for steps in reversed(local) if is_whole(local[steps])), ""
        )
        if resume and newest and not stored:
            return True
        owner = self._folder / OWNER
        is_owner = owner.exists() and self._earlier_owner in owner.read_text().split("\n")
        return is_owner and newest >= max(set(stored) - {_STAND_IN}, default="")

    def _set_aside_unsent_work(self) -> None:
        """Moves the copy away if it may hold anything that the store lacks."""
        folder = self._folder
        local = (f"{CHECKPOINTS}/{path.name}" for path in checkpoints_in(folder))
        if not (folder / OWNER).exists() and all(is_in_both(self._store, folder, c) for c in local):
            return
        aside = unused_name(folder.with_name(f"{folder.name}.earlier"))
        aside.mkdir()
        aside.with_name(aside.name + _LOCK_SUFFIX).mkdir(exist_ok=True)
        # Checkpoints go last, so that a start that is killed here is followed by the same choice.
        for path in sorted(folder.iterdir(), key=lambda path: path.name == CHECKPOINTS):
            if path.name == SECRETS:
                write_atomically(aside / SECRETS, path.read_text(), mode=0o600)
            elif not (
                _is_of_another_run(path) or any(map(Path.is_dir, path.rglob(f"*{_LOCK_SUFFIX}")))
            ):
                path.rename(aside / path.name)
        log.warning(
            "%s no longer has the run that was trained on this machine. That is now in %s.",
            self._store.url,
            aside,
        )

    def _stamps(self) -> dict[str, Stamp]:
        """Returns the stamps of the copy's files, other than its checkpoints."""
        stamps = {}
        for parent, folders, files in os.walk(self._folder):
            folders[:] = [
                name
                for name in folders
                if Path(parent, name) != self._folder / CHECKPOINTS
                and not _is_of_another_run(Path(parent, name))
            ]
            for path in (Path(parent, name) for name in files if PARTIAL not in name):
                name = path.relative_to(self._folder).as_posix()
                with contextlib.suppress(FileNotFoundError):
                    if name not in _NEVER_SENT and path.is_file():
                        stat = path.stat()
                        stamps[name] = (stat.st_mtime_ns, stat.st_size)
        return stamps

    @property
    def has_begun(self) -> bool:
        """Returns whether the run wrote its settings. A refused run must not change the store."""
        return self._is_claimed or self._stamps().get(CONFIG) != self._first_stamps.get(CONFIG)

    def push(self, is_last: bool = False) -> None:
        """Uploads what has changed, and then deletes what it supersedes.

        Logs and the buffer go before the checkpoints that they led to. The last upload may be cut
        short, so there the newest checkpoint goes before them.
        """
        with self._lock:
            if not self.has_begun:
                return
            self._is_last = is_last
            self._stop_if_unwanted()
            self._claim()
            checkpoints = list(checkpoints_by_steps(self._folder).items())[::-1]
            stamps = self._stamps()
            self._send_file(CONFIG, stamps)
            if is_last and checkpoints:
                self._send_checkpoint(*checkpoints[0])
            for name in sorted(stamps, key=lambda name: not is_run_file(name)):
                self._send_file(name, stamps)
            are_sent = [self._send_checkpoint(steps, path) for steps, path in checkpoints]
            if are_sent and all(are_sent):
                self._delete_checkpoints_but([_checkpoint_name(steps) for steps, _ in checkpoints])
            self._delete_old_snapshots(stamps)
            if is_last:
                self._stop_if_unwanted()
                (self._folder / OWNER).unlink(missing_ok=True)

    def _stop_if_unwanted(self) -> None:
        """Ends a periodic upload once the last one is due, and the last one once it is given up.

        A thread that waits for the store cannot be ended, and by the time that it has its answer, a
        resumed run may own the store and the copy. So this comes before every change to either.
        """
        if self._is_closed or (self._is_closing and not self._is_last):
            raise InterruptedError

    def _claim(self) -> None:
        """Writes our token to the store, or raises if another learner has written its own."""
        if not self._is_claimed:  # first, since the store may never answer
            write_atomically(self._folder / OWNER, f"{self._earlier_owner}\n{self._token}")
        if (owner := self._stored_owner()) != self._token:
            if self._is_claimed or owner != self._earlier_owner:
                raise TakenOverError(f"Another learner has taken over {self._store.url}.")
            self._upload(io.BytesIO(self._token.encode()), OWNER)
        if not self._is_claimed:
            self._stop_if_unwanted()
            write_atomically(self._folder / OWNER, self._token)
            self._is_claimed = True

    def _upload(self, file: BinaryIO, name: str) -> None:
        def on_progress() -> None:
            self._stop_if_unwanted()
            if file.tell() > self._furthest_offsets.get(name, 0):
                self._furthest_offsets[name] = file.tell()
                self._last_progress = time.monotonic()

        self._stop_if_unwanted()
        file.seek(0)
        self._store.upload(file, name, on_progress)
        self._furthest_offsets.pop(name, None)

    def _delete(self, name: str) -> None:
        self._stop_if_unwanted()
        self._store.delete(name)

    def _send_file(self, name: str, stamps: Mapping[str, Stamp]) -> None:
        if stamps.get(name) != self._sent.get(name):
            with contextlib.ExitStack() as stack:
                try:
                    file = stack.enter_context((self._folder / name).open("rb"))
                except FileNotFoundError:
                    return
                self._sent[name] = None
                self._upload(file, name)
                self._sent[name] = stamps.get(name)

    def _send_checkpoint(self, steps: int, path: Path) -> bool:
        """Returns false if the checkpoint was pruned before its files could be opened."""
        with contextlib.ExitStack() as stack:
            try:
                files = stack.enter_context(_opened_together(path))
            except FileNotFoundError:
                return False
            sums = files[SUMS].read()
            checkpoint = _checkpoint_name(steps)
            if self._checkpoints.get(checkpoint) != sums:
                if self._checkpoints.get(checkpoint):  # keep a whole one while overwriting
                    self._upload_checkpoint(_STAND_IN, files, sums)
                self._upload_checkpoint(checkpoint, files, sums)
        return True

    def _upload_checkpoint(self, checkpoint: str, files: dict[str, BinaryIO], sums: bytes) -> None:
        was_there = checkpoint in self._checkpoints
        self._checkpoints[checkpoint] = None
        if was_there:
            self._delete(f"{checkpoint}/{SUMS}")
        for name, file in files.items():
            self._upload(file, f"{checkpoint}/{name}")
        self._checkpoints[checkpoint] = sums

    def _delete_checkpoints_but(self, kept: list[str]) -> None:
        for checkpoint in sorted(self._checkpoints.keys() - kept):
            if checkpoint == _STAND_IN or checkpoint < max(kept):
                self._checkpoints[checkpoint] = None
                for name in reversed(CHECKPOINT_FILES):
                    self._delete(f"{checkpoint}/{name}")
                del self._checkpoints[checkpoint]

    def _delete_old_snapshots(self, stamps: Mapping[str, Stamp]) -> None:
        stored = [name for name in self._sent if name.startswith(SNAPSHOTS) and is_run_file(name)]
        newest = max((name for name in stored if name in stamps and self._sent[name]), default="")
        for name in stored:
            if name not in stamps and name < newest:
                self._delete(name)
                del self._sent[name]

    def follow(self, stop: Stop) -> None:
        """Pushes each new checkpoint at once, and the logs now and then."""
        last_checkpoints: list[Path] = []
        next_time = 0.0
        while not self._is_closing:
            time.sleep(_CHECK_SECONDS)
            started = time.monotonic()
            if (found := checkpoints_in(self._folder)) == last_checkpoints and started < next_time:
                continue
            if self._is_closing or not self.has_begun:
                continue
            last_checkpoints = found
            try:
                self.push()
            except TakenOverError as error:
                stop.request(Ending.failed(error), exit_status=1)
                return
            except InterruptedError:
                return
            except OSError as error:
                self._prepare_to_try_again(error)
            took = time.monotonic() - started
            next_time = time.monotonic() + max(_LOG_SECONDS, _PAUSE_FACTOR * took)

    def _prepare_to_try_again(self, error: OSError) -> None:
        log.warning("Cannot upload to %s, and will try again: %s", self._store.url, error)
        with self._lock, contextlib.suppress(OSError):
            self._store.reconnect()

    def finish(self, stop: Stop) -> None:
        """Makes the last upload, and retries it until its time limit."""
        self._is_closing = True
        self._last_progress = started = time.monotonic()
        outcome: concurrent.futures.Future[None] = concurrent.futures.Future()
        last_error = OSError("the store does not answer")

        def push_until_done() -> None:
            nonlocal last_error
            while not outcome.done():
                try:
                    self.push(is_last=True)
                    outcome.set_result(None)
                except OSError as error:
                    if self._is_closed:
                        return
                    last_error = error
                    self._prepare_to_try_again(error)
                    time.sleep(_RETRY_SECONDS)
                except Exception as error:
                    outcome.set_exception(error)

        threading.Thread(target=push_until_done, name="last-upload", daemon=True).start()
        is_announced = False
        try:
            while not concurrent.futures.wait([outcome], POLL_SECONDS).done:
                waited = time.monotonic() - started
                if stop.is_hurried() and waited > _RETRY_SECONDS:
                    raise HeadraceError("a second signal cut it short")
                is_refused = isinstance(last_error, PermissionError)
                allowed = _REFUSED_SECONDS if is_refused else _LAST_UPLOAD_SECONDS
                if time.monotonic() - self._last_progress > allowed:
                    raise HeadraceError(f"it got no further for {allowed:g} s: {last_error}")
                if waited > _RETRY_SECONDS and not is_announced:
                    is_announced = True
                    log.info("Waiting for the last upload. A second Ctrl-C or SIGTERM gives it up.")
        finally:
            self._is_closed = True
        outcome.result()


def _checkpoint_name(steps: int) -> str:
    return f"{CHECKPOINTS}/{steps:012}"


def _is_of_another_run(path: Path) -> bool:
    """Returns whether this is the copy of a run whose URL lies under ours."""
    return path.with_name(path.name + _LOCK_SUFFIX).is_dir()


@contextlib.contextmanager
def _opened_together(checkpoint: Path) -> Iterator[dict[str, BinaryIO]]:
    """Opens the files of one checkpoint, even if another takes its folder's name meanwhile."""
    with contextlib.ExitStack() as stack:
        folder = os.open(checkpoint, os.O_RDONLY)
        stack.callback(os.close, folder)
        yield {
            name: stack.enter_context(os.fdopen(os.open(name, os.O_RDONLY, dir_fd=folder), "rb"))
            for name in CHECKPOINT_FILES
        }


@contextlib.contextmanager
def mirrored(url: str, resume: bool, stop: Stop) -> Iterator[Path]:
    """Yields the local folder to train in, and uploads what is written there to `url`."""
    store = Store(url)
    folder = store.local_copy("train")
    lock = folder.with_name(folder.name + _LOCK_SUFFIX)
    with contextlib.ExitStack() as stack:
        with store.explaining():
            lock.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(locked(lock))
            except BlockingIOError:
                raise ConfigError(f"Another run is using {store.url}. Change --out.") from None
            mirror = Mirror(store, folder, resume)
            # Test write access now, so that a run does not find out only at its end.
            store.upload(io.BytesIO(), OWNER + PARTIAL)
            store.delete(OWNER + PARTIAL)
        threading.Thread(target=mirror.follow, args=(stop,), daemon=True).start()
        try:
            yield folder
        except ConfigError as error:
            raise ConfigError(str(error).replace(str(folder), store.url)) from None
        finally:
            stop.lift_deadline()
            try:
                mirror.finish(stop)
            except HeadraceError as error:
                advice = "" if isinstance(error, TakenOverError) else " --resume here uploads it."
                raise HeadraceError(
                    f"The last upload to {store.url} failed: {str(error).rstrip('.')}.\n"
                    f"The run is in {folder}.{advice}"
                ) from None
            if mirror.has_begun:
                log.info("Uploaded the run to %s.", store.url)
