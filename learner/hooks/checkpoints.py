"""Writes a checkpoint when one is due, while the next update runs."""

import concurrent.futures
import contextlib
import copy
import functools
import logging
import threading
import time
from pathlib import Path

from ...agents.format1 import stored_settings
from ...core.stopping import saving
from ...runs.checkpoints import Checkpoint, CheckpointState, path_for, prune, write_checkpoint
from ...runs.progress import Counters
from ..buffer_keeper import BufferKeeper
from ..snapshot import Snapshot
from ..state import RankState
from .hook import Hook, Metrics
from .standby import Standby, Write

log = logging.getLogger(__name__)

_REPORT_SECONDS = 30.0


class Checkpoints(Hook):
    def __init__(
        self, state: RankState, restored: Path | None, buffer: BufferKeeper | None = None
    ) -> None:
        self.newest = restored
        self.pinned: frozenset[Path] = frozenset()
        """Those that must not be pruned yet."""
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
            self.wait()  # which raises if it failed
        config = self._job.checkpoint
        by_time = time.monotonic() - self._last_time >= config.every_seconds
        updates = self._state.counters.updates
        if by_time or (config.every_updates and updates % config.every_updates == 0):
            self.save()

    def close(self, reason: str) -> None:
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
        """Whether the present weights are saved, or being saved."""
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

    def capture(self, is_kept_late: bool = False) -> Write:
        """Copies the state. With `is_kept_late`, it is written even after a newer one."""
        counters = self._state.counters
        state = CheckpointState(
            format=self._job.spec.format,
            spec=self._job.spec_at(counters.stage),
            algorithm=stored_settings(self._job.algorithm),
            counters=copy.deepcopy(counters),
            seconds=self._state.pace.seconds(),
            rating=self._state.models.rating,
        )
        models = self._state.models
        snapshots = {
            name: Snapshot(part, models.finite_check) for name, part in models.state().items()
        }
        return functools.partial(self._write, state, snapshots, is_kept_late)

    def _write(
        self, state: CheckpointState, snapshots: dict[str, Snapshot], is_kept_late: bool
    ) -> None:
        if self._buffer and not self._is_closing:  # replay saves by itself as it stops
            self._buffer.save()
        path = path_for(self._job.folder, state.counters.steps)
        with saving(f"the checkpoint {path}"), self._folder_lock:
            tensors = {name: snapshots.pop(name).to_bytes() for name in list(snapshots)}
            is_overtaken = state.counters.updates < self._saved.updates
            if is_overtaken and (path.exists() or not is_kept_late):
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
