"""The loss on episodes that are never trained on. Each rank reads its part of them itself."""

import itertools
import logging

import numpy as np

from ...agents.fields import trajectory_fields
from ...agents.trajectories import Trajectories, to_device
from ...core.errors import CorruptError
from ...envs.vector import Array, Arrays
from ...nets.modes import evaluating
from ...offline.config import DatasetConfig
from ...offline.coverage import split
from ...offline.dataset import Dataset
from ...offline.pieces import cut
from ..data.source import Source
from ..state import RankState
from .hook import Hook, Metrics

log = logging.getLogger(__name__)


class HeldOutLoss(Hook):
    def __init__(self, state: RankState, config: DatasetConfig, source: Source) -> None:
        assert state.job.spec.dataset
        self._state = state
        self._period = config.evaluate_updates
        self._source = source
        self._dataset = Dataset(config.path)
        episodes = split(state.job.spec.dataset)[1]
        self._episodes = episodes[state.ranks.rank :: state.ranks.size].tolist()
        self._measured_at = state.counters.updates

    def after_update(self, metrics: Metrics) -> None:
        if self._state.counters.updates % self._period == 0 or self._source.why_over():
            self._measure_all()

    def finish(self) -> None:
        """Measures once more, since a dataset's last batch may have brought no update."""
        if self._state.counters.updates != self._measured_at:
            self._measure_all()

    def _measure_all(self) -> None:
        counters = self._state.counters
        sums = sum((self._measure(episode) for episode in list(self._episodes)), np.zeros(2))
        loss, steps = np.sum(self._state.ranks.all_gather(sums.tolist()), 0).tolist()
        counters.held_out_loss = loss / steps if steps else None
        self._measured_at = counters.updates

    def _measure(self, number: int) -> Array:
        """The sum of an episode's losses, and their count."""
        job = self._state.job
        (model,) = self._state.models.by_policy.values()
        sums = np.zeros(2)
        try:
            pieces = cut(self._dataset.read(number, job.spec.spaces), job.spec, 0, "")
        except CorruptError as error:
            log.warning("Skipping the damaged held-out episode %d: %s", number, error)
            self._episodes.remove(number)
            return sums
        while some := list(itertools.islice(pieces, job.trajectories)):
            batch = self._as_batch(some)
            context = model.context_for(batch, self._state.counters)
            with evaluating(model.agent):
                losses = model.agent.held_out_loss(batch, context)
            if losses is not None:
                sums += (losses[batch.real].sum().item(), len(losses[batch.real]))
        return sums

    def _as_batch(self, pieces: list[Arrays]) -> Trajectories:
        spec = self._state.job.spec
        arrays = {}
        for name, field in trajectory_fields(spec).items():
            parts = [piece[name] for piece in pieces]
            arrays[name] = np.stack(parts) if field.rows else np.concatenate(parts)
        return to_device(arrays, spec, self._state.models.device)
