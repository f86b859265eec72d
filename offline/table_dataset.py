"""Reads tables as episodes, in the spaces of a run or in those that the data suggests."""

import functools
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..core.codec import Array
from ..core.errors import ConfigError, HeadraceError
from ..core.spaces import Layout, Spaces
from ..envs.conversion import Conversion
from ..envs.layout import ActionRange, holds_integers, leaves
from .config import DataConfig
from .episodes import ROUNDING, DamagedEpisodeError, Dataset, Episode, to_episode
from .table_store import open_store

log = logging.getLogger(__name__)

_MAX_CHOICES = 20
"""Without an environment, whole numbers within so small a range are taken for discrete actions."""
_MAX_SHARE_CLIPPED = 0.5


class TableDataset(Dataset):
    """In a table, each row is a step. Its columns fill the leaves of a run's spaces in order."""

    def __init__(self, paths: list[Path], config: DataConfig, setting: str) -> None:
        self._source = config.path
        self._setting = setting
        self._store = open_store(tuple(paths), config.columns(), setting)
        self._summary = summary = self._store.summary
        self.episodes = summary.episodes
        self.steps = summary.steps
        self.has_rewards = config.reward is not None
        lost = (
            f"{summary.lost:,} of the {summary.lost + summary.steps:,} rows of {config.path} lack "
            f"a value. The first is in {summary.first_lost}."
        )
        if not (summary.steps or summary.lost):
            raise ConfigError(f"{config.path} has no rows below its header.")
        if not summary.steps or summary.lost > config.max_lost * (summary.lost + summary.steps):
            raise ConfigError(
                f"{lost} Fill them in, leave that column out, or raise {setting}.max_lost."
            )
        if summary.lost:
            self._warn(f"{lost} They are left out.")

    def spaces(self, action_masks: bool = True) -> Spaces:
        """Returns a vector of observations, and actions within the range that the log has."""
        from gymnasium.spaces import Box, Discrete, MultiDiscrete

        from ..envs.describe import describe

        summary = self._summary
        places = self._store.places("actions")
        low, high = (np.array(each, np.float32)[places] for each in (summary.low, summary.high))
        sizes = high - low + 1
        actions: Any = Box(low, high)
        if all(summary.is_whole[place] for place in places) and sizes.max() <= _MAX_CHOICES:
            actions = MultiDiscrete(sizes.astype(int), start=low.astype(int))
            actions = actions if len(places) > 1 else Discrete(int(sizes[0]), start=int(low[0]))
        observations = Box(-np.inf, np.inf, (len(self._store.places("observations")),))
        return describe(observations, actions, False)

    def check(self, spaces: Spaces) -> None:
        if spaces.mask_source:
            raise ConfigError("A table holds no action masks. Set env.action_masks to false.")
        for key, layout in _layouts(spaces).items():
            places = self._store.places(key)
            if len(places) != (size := _size(layout)):
                raise ConfigError(
                    f"{self._setting}.{key} gives {len(places)} numbers for each row, and the "
                    f"environment's {key} have {size}. Name a column for each, in its order."
                )
            for _, _, leaf in leaves(layout, key):
                own, places = places[: _size(leaf)], places[_size(leaf) :]
                for entry, place in enumerate(own):
                    self._check_column(place, leaf, entry)

    def _check_column(self, place: int, leaf: Layout, entry: int) -> None:
        """Raises, or warns, if a column's values do not fit an entry of the environment's space."""
        summary = self._summary
        low, high = _bounds(leaf, entry)
        is_action = summary.columns[place].setting == "actions"
        needs_whole = leaf.type != "Box" or (holds_integers(leaf) and not is_action)
        slack = ROUNDING * (high - low) if math.isfinite(high - low) and not needs_whole else 0
        fits = low - slack <= summary.low[place] and summary.high[place] <= high + slack
        if fits and (summary.is_whole[place] or not needs_whole):
            return
        share, cell = self._find(
            place, lambda v: (v < low - slack) | (v > high + slack) | (needs_whole & (v % 1 != 0))
        )
        bounds = f"from {low:g} to {high:g}"
        if needs_whole:
            raise ConfigError(f"{cell} is not a whole number {bounds}, as the environment needs.")
        beyond = (
            f"{cell} is beyond the environment's range, {bounds}, like {share:.1%} of its column."
        )
        if is_action and share > _MAX_SHARE_CLIPPED:
            raise ConfigError(f"{beyond} Convert the column to its units, or clip it.")
        self._warn(
            f"{beyond} {'They are clipped.' if is_action else 'Check the units and the order.'}"
        )

    def _find(self, place: int, is_wrong: Callable[[Array], Array]) -> tuple[float, str]:
        """Returns the share of a column's values that are wrong, and where the first one is."""
        count, first = 0, None
        for _, _, rows in self._store.chunks():
            rows = rows[np.isfinite(rows["values"][:, place])]
            wrong = rows[is_wrong(rows["values"][:, place].astype(np.float64))]
            first = wrong[0] if len(wrong) and not count else first
            count += len(wrong)
        return count / self._summary.rows, self._store.where(first, place)

    def read(self, number: int, spaces: Spaces) -> Episode:
        values, is_terminal, has_last_observation = self._store.episode(number)
        steps = len(values) - 1
        raw = {
            key: _unflattened(iter(values[: steps + more, self._store.places(key)].T), layout)
            for more, (key, layout) in zip((1, 0), _layouts(spaces).items(), strict=True)
        }
        is_last = np.arange(steps) == steps - 1
        raw |= {"terminations": is_last & is_terminal, "truncations": is_last & (not is_terminal)}
        raw["rewards"] = values[:steps, self._store.places("reward")].sum(1)
        try:
            episode = to_episode(raw, Conversion(spaces))
        except HeadraceError as error:
            raise DamagedEpisodeError(str(error), steps) from error
        return episode._replace(has_last_observation=has_last_observation)

    def _warn(self, text: str) -> None:
        if not self._store.is_inherited:
            _warn_once(text)


@functools.cache
def _warn_once(text: str) -> None:
    log.warning("Warning: %s", text)


def _layouts(spaces: Spaces) -> dict[str, Layout]:
    assert spaces.observation_layout
    assert spaces.action_layout
    return {"observations": spaces.observation_layout, "actions": spaces.action_layout}


def _size(layout: Layout) -> int:
    return sum(math.prod(leaf.shape) for _, _, leaf in leaves(layout, ""))


def _bounds(leaf: Layout, entry: int) -> tuple[float, float]:
    if leaf.sizes:
        return leaf.starts[entry], leaf.starts[entry] + leaf.sizes[entry] - 1
    if leaf.low:
        _, _, low, high = ActionRange.of(leaf)
        return low[entry], high[entry]
    return leaf.span or (-math.inf, math.inf)


def _unflattened(columns: Iterator[Array], layout: Layout) -> Any:
    """Takes as many columns as a space has numbers, and returns them as a batch of that space."""
    if layout.children:
        inner = {c.key: _unflattened(columns, c) for c in layout.children if c.type != "Text"}
        return list(inner.values()) if layout.type == "Tuple" else inner
    values = np.stack([next(columns) for _ in range(_size(layout))], 1)
    is_codes = holds_integers(layout) and not layout.low
    return values.reshape(-1, *layout.shape).astype(np.int64 if is_codes else np.float32)
