"""On-policy data: each trajectory once, as fresh as can be."""

from .source import Setting, Source


class QueueSource(Source):
    def __init__(self, setting: Setting) -> None:
        # QueueSource depth is policy lag, so the table holds just the batch that is being made ready.
        super().__init__(setting, max_steps=setting.job.algorithm.batch_steps)
