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
from ...runs.checkpoints import Checkpoint, CheckpointState, path_for, prune, write_checkpoint
from ..snapshot import Snapshot
from ..state import RankState
from .hook import Hook, Metrics
from .standby import Standby, Write

log = logging.getLogger(__name__)

_REPORT_SECONDS = 30.0


class Checkpoints(Hook):
    def __init__(self, state: RankState, restored: Path | None) -> None:
        self.newest = restored
        self._state = state
        self._job = state.job
        self._saved = copy.deepcopy(state.counters)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoints")
        self._writing: concurrent.futures.Future[None] | None = None
        self._last_time = time.monotonic()
        self._folder_lock = threading.Lock()
        ranks = state.ranks
        self._standby = Standby(self._capture, ranks.clock) if ranks.queues_collectives else None

    def after_update(self, metrics: Metrics) -> None:
        if self._standby:
            self._standby.note_update()
        if self._writing and self._writing.done():
            self._wait()  # which raises if it failed
        config = self._job.checkpoint
        by_time = time.monotonic() - self._last_time >= config.every_seconds
        updates = self._state.counters.updates
        if by_time or (config.every_updates and updates % config.every_updates == 0):
            self._save()

    def close(self, reason: str) -> None:
        """Saves the last checkpoint, even if the one before could not be written."""
        with contextlib.suppress(OSError):  # it was logged when it failed
            self._wait()
        if self._standby:
            self._standby.close()
            if self._state.ranks.has_lost_peer:
                self._standby.write()
                return
        self._save()
        self._wait()

    def _save(self) -> None:
        """Waits for the one before, so that a slow disk costs time and not memory."""
        self._wait()
        self._last_time = time.monotonic()
        counters = self._state.counters
        if counters.updates and counters != self._saved:
            self._writing = self._thread.submit(self._capture())

    def _capture(self) -> Write:
        counters = self._state.counters
        state = CheckpointState(
            format=self._job.spec.format,
            spec=self._job.spec_at(counters.stage),
            algorithm=stored_settings(self._job.algorithm),
            counters=copy.deepcopy(counters),
            seconds=self._state.pace.seconds(),
        )
        model = self._state.model
        snapshots = {
            name: Snapshot(part, model.finite_check) for name, part in model.state().items()
        }
        return functools.partial(self._write, state, snapshots)

    def _write(self, state: CheckpointState, snapshots: dict[str, Snapshot]) -> None:
        tensors = {name: snapshots.pop(name).to_bytes() for name in list(snapshots)}
        path = path_for(self._job.folder, state.counters.steps)
        with self._folder_lock:
            if state.counters.updates < self._saved.updates:  # a standby that was overtaken
                return
            try:
                write_checkpoint(Checkpoint(path, state, tensors))
            except OSError as error:
                log.warning("Cannot write the checkpoint %s: %s.", path, error.strerror or error)
                raise
            self.newest = path
            self._saved = state.counters
            prune(self._job.folder, self._job.checkpoint.keep)

    def _wait(self) -> None:
        writing = self._writing
        self._writing = None
        if writing:
            while not concurrent.futures.wait([writing], _REPORT_SECONDS).done:
                log.info("Waiting for the disk to take a checkpoint in %s.", self._job.folder)
            writing.result()
