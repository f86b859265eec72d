"""This module has the settings of recorded data, and of a run that trains on it."""

from ..core.columns import ColumnsConfig
from ..core.errors import ConfigError
from ..core.settings import Count, Fraction, NonNegativeInt

_HELD_OUT_SHARE = 0.05
_MAX_HELD_OUT = 50


class DataConfig(ColumnsConfig):
    """These settings say where recorded episodes are, and how they are read."""

    path: str
    """The path is a CSV or Parquet file, a folder of those, or a Minari dataset's folder or id.

    From Python, it may be a DataFrame.
    """
    max_lost: Fraction = 0.05
    """The run fails if more than this share of the steps is damaged or has missing values."""


class DatasetConfig(DataConfig):
    epochs: Count | None = None
    """The run makes this many passes over the dataset.

    By default it trains until the held-out loss stops falling, or with no such loss, for one pass.
    """
    held_out: NonNegativeInt | None = None
    """This many episodes are never trained on. The default is 5%, but from 1 to 50."""
    evaluate_updates: Count | None = None
    """The held-out loss is measured once in this many updates, and at the end.

    The default is once in 200 minibatches, or less often if many steps are held out.
    """

    def held_out_of(self, episodes: int) -> int:
        default = min(max(1, round(episodes * _HELD_OUT_SHARE)), _MAX_HELD_OUT, episodes - 1)
        count = max(0, default) if self.held_out is None else self.held_out
        if count >= episodes:
            raise ConfigError(
                f"{self.path} has {episodes:,} episodes, which leaves none to train on. "
                "Lower dataset.held_out, or record more."
            )
        return count
