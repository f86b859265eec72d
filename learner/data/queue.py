"""On-policy data: each trajectory once, as fresh as can be."""

from ..state import RankState
from .source import Source


class QueueSource(Source):
    def __init__(self, state: RankState, policy: str = "") -> None:
        # Queue depth is policy lag, so the table holds just the batches that are being made ready.
        batches = max(1, state.prefetch)
        super().__init__(state, batches * state.job.algorithm.batch_steps, batches - 1, policy)
