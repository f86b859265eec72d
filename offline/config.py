"""The settings of training on a dataset."""

from ..core.errors import ConfigError
from ..core.settings import Count, Settings, Whole

_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 50


class DatasetConfig(Settings):
    path: str
    """A Minari dataset's folder, or the id of a local one."""
    epochs: Count = 1
    held_out: Whole | None = None
    """Episodes that are never trained on. Unset: 5%, from 1 to 50."""
    evaluate_updates: Count = 200
    """The loss on them is measured this often, and at the end."""

    def held_out_of(self, episodes: int) -> int:
        usual = min(max(1, round(episodes * _HELD_OUT_SHARE)), _MOST_HELD_OUT, episodes - 1)
        count = max(0, usual) if self.held_out is None else self.held_out
        if count >= episodes:
            raise ConfigError(
                f"{self.path} has {episodes:,} episodes, which leaves none to train on. "
                "Lower dataset.held_out, or record more."
            )
        return count
