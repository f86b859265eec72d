"""The loss on episodes that are never trained on. Each rank reads its part of them itself."""

import itertools
import logging

import numpy as np

from ...agents.fields import trajectory_fields
from ...agents.trajectories import to_device
from ...core.errors import CorruptError
from ...envs.vector import Array, Arrays
from ...experiment.job import Job
from ...offline.coverage import split
from ...offline.dataset import Dataset
from ...offline.pieces import cut
from ...runs.progress import Counters
from ..data.validator import HostBatch
from ..distributed.ranks import Ranks
from ..model import Model

log = logging.getLogger(__name__)


class HeldOut:
    def __init__(self, job: Job, model: Model, ranks: Ranks, counters: Counters) -> None:
        self._job, self._model, self._ranks, self._counters = job, model, ranks, counters
        self._measured_at = 0
        if job.dataset and job.spec.dataset:
            self._dataset = Dataset(job.dataset.path)
            self._episodes = split(job.spec.dataset)[1][ranks.rank :: ranks.size].tolist()

    def measure_if_due(self, is_last: bool) -> None:
        config, updates = self._job.dataset, self._counters.updates
        if not config or updates == self._measured_at:
            return
        if is_last or updates % config.evaluate_updates == 0:
            sums = sum((self._measure(episode) for episode in list(self._episodes)), np.zeros(2))
            loss, steps = np.sum(self._ranks.all_gather(sums.tolist()), 0).tolist()
            self._counters.held_out_loss = loss / steps if steps else None
            self._measured_at = updates

    def _measure(self, number: int) -> Array:
        """The sum of the actions' negative log-probabilities, and their count."""
        spec, sums = self._job.spec, np.zeros(2)
        try:
            pieces = cut(self._dataset.read(number, spec.spaces), spec, 0, "")
        except CorruptError as error:
            log.warning("Skipping the damaged held-out episode %d: %s", number, error)
            self._episodes.remove(number)
            return sums
        while some := list(itertools.islice(pieces, self._job.trajectories)):
            batch = to_device(self._as_rows(some), spec, self._model.network.device)
            log_probs = self._model.log_probs(batch)[batch.real]
            sums += (-log_probs.sum().item(), len(log_probs))
        return sums

    def _as_rows(self, pieces: list[Arrays]) -> HostBatch:
        rows = HostBatch({}, {})
        for name, field in trajectory_fields(self._job.spec).items():
            if field.rows:
                rows.fixed[name] = np.stack([piece[name] for piece in pieces])
            else:
                rows.varying[name] = np.concatenate([piece[name] for piece in pieces])
        return rows
