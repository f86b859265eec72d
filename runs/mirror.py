"""Keeps a run folder on object storage in step with the local copy that a run trains in."""

import contextlib
import io
import logging
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ..core.errors import ConfigError, HeadraceError
from ..core.files import locked, write_whole
from ..core.stopping import Stop
from .folder import CONFIG, SUMS, checkpoints_in
from .remote import OWNER, Store, checkpoint_of, fetch, is_in_both

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_LOG_SECONDS = 10.0
_PAUSE_FOR_AN_UPLOAD = 10
"""Times as long as it took, since logs are sent whole however long they grow."""
_LAST_SECONDS = 120.0
_UNFINISHED = re.compile(r"live\.json|snapshots/lock|.*\.partial|checkpoints/(?!\d{12}/).*")

Stamp = tuple[int, int]


class TakenOverError(HeadraceError):
    pass


class Mirror:
    def __init__(self, store: Store, folder: Path) -> None:
        """A copy that the store still names is at least as new as the store, and is kept."""
        self._store = store
        self._folder = folder
        owner = folder / OWNER
        self._token = secrets.token_hex(16).encode()
        self._earlier_owner = store.read(OWNER)
        if is_stale := not owner.exists() or owner.read_bytes() != self._earlier_owner:
            shutil.rmtree(folder, ignore_errors=True)
            fetch(store, folder, everything=True)
            owner.unlink(missing_ok=True)
        self._is_claimed = False
        self._first_stamps = stamps = self._stamps()
        checkpoints = filter(None, set(map(checkpoint_of, stamps)))
        there = {each for each in checkpoints if is_in_both(store, folder, each)}
        self._sent: dict[str, Stamp | None] = {
            name: stamps[name] for name in stamps if is_stale or checkpoint_of(name) in there
        }
        """What the store has of each file. None: something, or perhaps nothing."""
        self._lock = threading.Lock()

    def _stamps(self) -> dict[str, Stamp]:
        stamps = {}
        with contextlib.suppress(FileNotFoundError):  # a folder was renamed while it was listed
            for path in list(self._folder.rglob("*")):
                name = path.relative_to(self._folder).as_posix()
                with contextlib.suppress(FileNotFoundError):
                    if name != OWNER and not _UNFINISHED.fullmatch(name) and path.is_file():
                        stamps[name] = ((found := path.stat()).st_mtime_ns, found.st_size)
        return stamps

    @property
    def has_begun(self) -> bool:
        """A run that was refused has written no settings, and must leave the store as it is."""
        return self._is_claimed or self._stamps().get(CONFIG) != self._first_stamps.get(CONFIG)

    def push(self) -> None:
        """Logs go first, so that they hold all that led to a checkpoint, and deletions last."""
        with self._lock:
            if not self.has_begun:
                return
            self._claim()
            stamps = self._stamps()
            changed = [name for name, stamp in stamps.items() if stamp != self._sent.get(name)]
            for name in changed:
                if not checkpoint_of(name):
                    self._send({name: stamps[name]})
            are_all_sent = True
            for checkpoint in sorted(filter(None, set(map(checkpoint_of, changed))), reverse=True):
                own = {name: stamps[name] for name in stamps if checkpoint_of(name) == checkpoint}
                are_all_sent &= self._send(own, marker=f"{checkpoint}/{SUMS}")
            # Otherwise the last whole one might go, with its successor not yet there.
            if are_all_sent and stamps:
                self._delete(self._sent.keys() - stamps.keys(), stamps)

    def _claim(self) -> None:
        if (owner := self._store.read(OWNER)) != self._token:
            if self._is_claimed or owner != self._earlier_owner:
                raise TakenOverError(f"Another learner has taken over {self._store.url}.")
            self._store.upload(io.BytesIO(self._token), OWNER)
        if not self._is_claimed:
            write_whole(self._folder / OWNER, self._token.decode())
            self._sent = dict.fromkeys(set(self._store.names()) - {OWNER}) | self._sent
            self._is_claimed = True

    def _send(self, stamps: dict[str, Stamp], marker: str | None = None) -> bool:
        """Returns false if the files were pruned first. Once they are open, that does no harm."""
        with contextlib.ExitStack() as stack:
            try:
                names = sorted({*stamps, *filter(None, [marker])}, key=lambda name: name == marker)
                files = {n: stack.enter_context((self._folder / n).open("rb")) for n in names}
            except FileNotFoundError:
                return False
            if marker in self._sent:
                self._store.delete(str(marker))
            self._sent |= dict.fromkeys(files)
            for name, file in files.items():
                self._store.upload(file, name)
        self._sent |= stamps
        return True

    def _delete(self, names: set[str], stamps: dict[str, Stamp]) -> None:
        has_checkpoint = any(map(checkpoint_of, stamps))
        for name in sorted(names, key=lambda name: not name.endswith(SUMS)):
            if (has_checkpoint or not checkpoint_of(name)) and not (self._folder / name).exists():
                self._store.delete(name)
                del self._sent[name]

    def follow(self, closed: threading.Event, stop: Stop) -> None:
        """Pushes each new checkpoint at once, and the logs now and then."""
        seen: list[Path] = []
        next_time = 0.0
        while not closed.wait(_LOOK_SECONDS):
            started = time.monotonic()
            if (found := checkpoints_in(self._folder)) == seen and started < next_time:
                continue
            if not self.has_begun:
                continue
            seen = found
            try:
                self.push()
            except TakenOverError as error:
                stop.request(f"failed: {error}", exit_status=1)
                return
            except OSError as error:
                log.warning("Cannot upload to %s, and will try again: %s", self._store.url, error)
            took = time.monotonic() - started
            next_time = time.monotonic() + max(_LOG_SECONDS, _PAUSE_FOR_AN_UPLOAD * took)


@contextlib.contextmanager
def mirrored(url: str, stop: Stop) -> Iterator[Path]:
    """The local folder to train in. What is written there reaches `url`."""
    store = Store(url)
    folder = store.local_copy("train")
    lock = folder.with_name(f"{folder.name}.lock")
    with contextlib.ExitStack() as stack:
        with store.explaining():
            lock.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(locked(lock))
            except BlockingIOError:
                raise ConfigError(f"Another run is using {url}. Change --out.") from None
            mirror = Mirror(store, folder)
            # Now, so that a run does not learn only at its end that it may not write.
            store.upload(io.BytesIO(), f"{OWNER}.partial")
            store.delete(f"{OWNER}.partial")
        closed = threading.Event()
        threading.Thread(target=mirror.follow, args=(closed, stop), daemon=True).start()
        try:
            yield folder
        except ConfigError as error:
            raise ConfigError(str(error).replace(str(folder), store.url)) from None
        finally:
            closed.set()
            stop.lift_deadline()
            _push_last(mirror, store, folder)


def _push_last(mirror: Mirror, store: Store, folder: Path) -> None:
    outcome: list[Exception | None] = []

    def push() -> None:
        try:
            mirror.push()
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=push, daemon=True)
    thread.start()
    thread.join(_LAST_SECONDS)
    if outcome != [None]:
        why = outcome[0] if outcome else f"it took over {_LAST_SECONDS:g} s"
        raise HeadraceError(
            f"The last upload to {store.url} failed: {why}\nThe run is in {folder}."
        )
    if mirror.has_begun:
        log.info("Uploaded the run to %s.", store.url)
