"""On-policy data: each trajectory once, as fresh as can be."""

from ..state import RankState
from .source import Source


class QueueSource(Source):
    def __init__(self, state: RankState) -> None:
        # Queue depth is policy lag, so the table holds just the batch that is being made ready.
        super().__init__(state, max_steps=state.job.algorithm.batch_steps)
