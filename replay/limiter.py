"""Holds readers and writers to a ratio of samples to inserts."""

from ..core.errors import RefusedError
from .config import TableConfig


class RatioLimiter:
    """Each insert earns `samples_per_insert` samples. The first `min_size` inserts are free."""

    def __init__(self, config: TableConfig) -> None:
        self._ratio = config.samples_per_insert
        self._tolerance = config.ratio_tolerance
        self._free_inserts = config.min_size
        self.inserts = 0
        self.samples = 0

    def _owed(self, ratio: float, more_inserts: int = 0) -> float:
        return (self.inserts + more_inserts - self._free_inserts) * ratio - self.samples

    def may_insert(self, count: int) -> bool:
        return not self._ratio or self._owed(self._ratio, count) <= self._tolerance

    def may_sample(self, count: int) -> bool:
        return not self._ratio or self._owed(self._ratio) - count >= -self._tolerance

    def check_batch(self, batch_size: int) -> None:
        if self._ratio and 2 * self._tolerance < batch_size + self._ratio:
            raise RefusedError(
                f"Batches of {batch_size} would leave readers and writers waiting for each other. "
                f"Raise the table's ratio_tolerance to {(batch_size + self._ratio) / 2:g} or more."
            )
