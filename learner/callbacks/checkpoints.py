"""Writes a checkpoint when one is due, while the next update runs."""

import concurrent.futures
import contextlib
import copy
import functools
import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ...client import DeadlineError
from ...client.fleet import request_snapshots
from ...core.errors import HeadraceError
from ...core.stopping import POLL_SECONDS, Ending, Stop, saving
from ...core.vitals import TimeSplit
from ...runs.checkpoints import Checkpoint, CheckpointState, path_for, prune, write_checkpoint
from ...runs.progress import Counters
from ..model import Snapshot
from ..state import RankState
from .base import Callback, Metrics
from .metrics import Warnings

Write = Callable[[], None]

_REFRESH_SECONDS = 5.0
_STUCK_SECONDS = 3.0
"""This wait is short enough to leave time to write before `headrace train` kills the rank."""
_STUCK_UPDATES = 4

_BUFFER_WARNING = "buffer"
_ANSWER_SECONDS = 5.0
_MAX_SNAPSHOT_SECONDS = 600.0

log = logging.getLogger(__name__)

_REPORT_SECONDS = 30.0


class Standby:
    """The standby keeps a recent checkpoint on the host, and writes it if an update never ends.

    NCCL only queues a collective. If a peer dies while one is queued, the GPU never drains. The
    next read from the GPU then blocks the main thread for good, so that it handles no signal
    either. Aborting the collective would let the steps queued behind it apply a partial sum.
    """

    def __init__(self, capture: Callable[[], Write], clock: TimeSplit) -> None:
        """Takes `capture`, which copies the state off the device and returns that copy's writer."""
        self._capture = capture
        self._clock = clock
        self._pending_write: Write | None = None
        self._captured_at = -math.inf
        self._worked = 0.0
        self._patience = _STUCK_SECONDS
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="standby", daemon=True).start()

    def note_update(self) -> None:
        """Refreshes the copy if that is due. Call this only when no collective is queued."""
        worked = self._seconds_worked()
        self._patience = max(_STUCK_SECONDS, _STUCK_UPDATES * (worked - self._worked))
        self._worked = worked
        if (now := time.monotonic()) - self._captured_at >= _REFRESH_SECONDS:
            self._captured_at = now
            self._pending_write = self._capture()

    def write(self) -> None:
        with self._lock:
            write = self._pending_write
            self._pending_write = None
            if write:
                write()

    def _seconds_worked(self) -> float:
        seconds = self._clock.seconds()
        return seconds["update"] + seconds["ranks"]

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            if self._seconds_worked() - self._worked > self._patience:
                with contextlib.suppress(OSError, HeadraceError):  # a later save would report it
                    self.write()

    def close(self) -> None:
        self._closed.set()


class BufferSaver:
    """The saver has replay snapshot its buffer with each checkpoint, and warns if it cannot."""

    def __init__(self, state: RankState, warnings: Warnings, stop: Stop) -> None:
        self._state = state
        self._warnings = warnings
        self._stop = stop

    def save(self) -> None:
        """Waits until each shard has a snapshot to go with the checkpoint that follows.

        A request to stop ends the wait, since the checkpoint is then worth more.
        """
        deadline = time.monotonic() + _MAX_SNAPSHOT_SECONDS
        try:
            while not (self._stop or request_snapshots(self._state.client, _ANSWER_SECONDS)):
                if time.monotonic() > deadline:
                    raise DeadlineError.after(_MAX_SNAPSHOT_SECONDS, "a snapshot")
        except HeadraceError as error:
            if not self._stop:
                self._warnings.note(
                    {_BUFFER_WARNING: f"A crash would lose the replay buffer: {error}"}
                )
        else:
            self._warnings.note({_BUFFER_WARNING: None})

    def note_missing(self) -> None:
        self._warnings.note(
            {
                _BUFFER_WARNING: "The replay buffer that goes with this checkpoint is gone: replay "
                "has no snapshot of it. Training goes on once a new one has filled to "
                "replay.min_size, and the return may dip."
            }
        )


class Checkpoints(Callback):
    def __init__(
        self, state: RankState, restored: Path | None, buffer: BufferSaver | None = None
    ) -> None:
        self.newest = restored
        self.pinned: frozenset[Path] = frozenset()
        """These checkpoints must not be pruned yet."""
        self._state = state
        self._job = state.job
        self._buffer = buffer
        self._is_closing = False
        self._saved = copy.deepcopy(state.counters)
        self._captured = self._saved
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoints")
        self._writing: concurrent.futures.Future[None] | None = None
        self._last_time = time.monotonic()
        self._folder_lock = threading.Lock()
        ranks = state.ranks
        self._standby = Standby(self.capture, ranks.clock) if ranks.queues_collectives else None

    def begin(self) -> None:
        is_over = self._job.limit_reached(self._state.counters)
        if self._buffer and self._state.has_lost_buffer and not is_over:
            self._buffer.note_missing()

    def after_update(self, metrics: Metrics) -> None:
        if self._standby:
            self._standby.note_update()
        if self._writing and self._writing.done():
            self.wait()  # this raises if the write failed
        config = self._job.checkpoint
        is_time = time.monotonic() - self._last_time >= config.every_seconds
        updates = self._state.counters.updates
        if is_time or (config.every_updates and updates % config.every_updates == 0):
            self.save()

    def close(self, reason: Ending) -> None:
        """Saves the last checkpoint, even if the one before could not be written."""
        self._is_closing = True
        with contextlib.suppress(OSError):  # it was logged when it failed
            self.wait()
        if self._standby:
            self._standby.close()
            if self._state.ranks.has_lost_peer:
                self._standby.write()
                return
        self.pinned = frozenset()
        self._captured = self._saved  # in case that write failed
        self.save()
        self.wait()
        self._prune()  # scores may have come since

    @property
    def is_current(self) -> bool:
        """Returns whether the current weights are saved, or being saved."""
        return self._captured == self._state.counters

    def has_written(self, counters: Counters) -> bool:
        return self._saved.updates >= counters.updates

    def save(self) -> None:
        self._last_time = time.monotonic()
        counters = self._state.counters
        if counters.updates and not self.is_current:
            self.wait()  # before the copy, so that a slow disk costs time and not memory
            self.submit(self.capture())
            self._captured = copy.deepcopy(counters)

    def submit(self, write: Write) -> None:
        self.wait()
        self._writing = self._thread.submit(write)

    def capture(self, keep_if_overtaken: bool = False) -> Write:
        """Copies the state to the host, and returns a function that writes it as a checkpoint.

        That function does nothing once a newer checkpoint exists, unless `keep_if_overtaken`.
        """
        counters = self._state.counters
        state = CheckpointState(
            spec=self._job.spec_at(counters.stage),
            algorithm=self._job.algorithm.model_dump(mode="json"),
            counters=copy.deepcopy(counters),
            seconds=self._state.pace.seconds(),
            rating=self._state.models.rating,
            scoring=self._job.scoring,
        )
        models = self._state.models
        snapshots = {
            name: Snapshot(part, models.finite_check) for name, part in models.state().items()
        }
        return functools.partial(self._write, state, snapshots, keep_if_overtaken)

    def _write(
        self, state: CheckpointState, snapshots: dict[str, Snapshot], keep_if_overtaken: bool
    ) -> None:
        if self._buffer and not self._is_closing:  # replay saves by itself as it stops
            self._buffer.save()
        path = path_for(self._job.folder, state.counters.steps)
        with saving(f"the checkpoint {path}"), self._folder_lock:
            tensors = {name: snapshots.pop(name).to_bytes() for name in list(snapshots)}
            is_overtaken = state.counters.updates < self._saved.updates
            if is_overtaken and (path.exists() or not keep_if_overtaken):
                return
            try:
                write_checkpoint(Checkpoint(path, state, tensors))
            except OSError as error:
                log.warning("Cannot write the checkpoint %s: %s.", path, error.strerror or error)
                raise
            if not is_overtaken:
                self.newest = path
                self._saved = state.counters
            self._prune()

    def _prune(self) -> None:
        prune(self._job.folder, self._job.checkpoint.keep, self.pinned)

    def wait(self) -> None:
        writing = self._writing
        self._writing = None
        if writing:
            while not concurrent.futures.wait([writing], _REPORT_SECONDS).done:
                log.info("Waiting for the disk to take a checkpoint in %s.", self._job.folder)
            writing.result()
