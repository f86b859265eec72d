"""The means of the recent episodes' own figures: their lengths, and the numbers in `info`."""

import logging
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from ..core.spaces import Spaces
from ..envs.infos import MOST_NAMES
from .progress import RECENT_EPISODES

log = logging.getLogger(__name__)

LENGTH = "episode_length"
POLICY_RETURN = "return/"


def returns_by_policy(by_agent: Mapping[str, float], spaces: Spaces) -> dict[str, float]:
    """Where a game has several policies: the mean over each one's agents that took part."""
    groups = spaces.policies if len(spaces.policies) > 1 else {}
    columns = {k: [by_agent[a] for a in g.agents if a in by_agent] for k, g in groups.items()}
    return {name: statistics.fmean(values) for name, values in columns.items() if values}


class EpisodeMeans:
    """Each figure's mean is over those of the last `window` episodes that had it."""

    def __init__(self, window: int | None = RECENT_EPISODES) -> None:
        self._recent: deque[Mapping[str, float]] = deque(maxlen=window)
        self._names: set[str] = set()
        self._is_full = False

    def add(self, episodes: Iterable[Mapping[str, float]]) -> None:
        for figures in episodes:
            self._recent.append({k: value for k, value in figures.items() if self._admit(k)})

    def clear(self) -> None:
        self._recent.clear()

    def means(self) -> dict[str, float]:
        columns = defaultdict(list)
        for figures in self._recent:
            for name, value in figures.items():
                columns[name].append(value)
        return {name: statistics.fmean(values) for name, values in columns.items()}

    def _admit(self, name: str) -> bool:
        if name in self._names or name == LENGTH or name.startswith(POLICY_RETURN):
            return True
        if len(self._names) < MOST_NAMES:
            self._names.add(name)
            return True
        if not self._is_full:
            self._is_full = True
            log.warning("Only %d names from `info` are kept, so %r is not.", MOST_NAMES, name)
        return False
