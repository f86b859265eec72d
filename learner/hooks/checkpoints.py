"""Writes a checkpoint when one is due, while the next update runs."""

import concurrent.futures
import copy
import logging
import time
from pathlib import Path

from ...experiment.job import Job
from ...runs.checkpoints import Checkpoint, CheckpointState, path_for, prune, write_checkpoint
from ...runs.progress import Counters
from ..model import Model
from ..snapshot import Snapshot

log = logging.getLogger(__name__)

_REPORT_SECONDS = 30.0


class Saver:
    def __init__(self, job: Job, model: Model, restored: Path | None, counters: Counters) -> None:
        self.newest, self._saved = restored, copy.deepcopy(counters)
        self._job, self._model = job, model
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "saver")
        self._writing: concurrent.futures.Future[None] | None = None
        self._last_time = time.monotonic()

    def is_due(self, updates: int) -> bool:
        config = self._job.checkpoint
        by_time = time.monotonic() - self._last_time >= config.every_seconds
        return by_time or bool(config.every_updates and updates % config.every_updates == 0)

    def save(self, counters: Counters, seconds: float) -> None:
        """Waits for the one before, so that a slow disk costs time and not memory."""
        self._wait()
        job, path = self._job, path_for(self._job.folder, counters.steps)
        self._last_time = time.monotonic()
        if not counters.updates or counters == self._saved:
            return
        state = CheckpointState(
            spec=job.spec_at(counters.stage),
            algorithm=job.algorithm.model_dump(mode="json"),
            counters=copy.deepcopy(counters),
            seconds=seconds,
        )
        snapshots = {name: Snapshot(tensors) for name, tensors in self._model.state().items()}
        self._writing = self._thread.submit(self._write, path, state, snapshots)

    def save_last(self, counters: Counters, seconds: float) -> None:
        """Is tried even if the one before could not be written."""
        try:
            self._wait()
        except OSError as error:
            log.warning("The checkpoint before the last could not be written: %s", error)
        self.save(counters, seconds)
        self._wait()

    def _write(self, path: Path, state: CheckpointState, snapshots: dict[str, Snapshot]) -> None:
        tensors = {name: snapshots.pop(name).to_bytes() for name in list(snapshots)}
        write_checkpoint(Checkpoint(path, state, tensors))
        self.newest, self._saved = path, state.counters
        prune(self._job.folder, self._job.checkpoint.keep)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            while not concurrent.futures.wait([writing], _REPORT_SECONDS).done:
                log.info("Waiting for the disk to take a checkpoint in %s.", self._job.folder)
            writing.result()
