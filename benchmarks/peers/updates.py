"""Follows the JSON lines that a system appends to a file, and times its updates."""

import json
import statistics
from collections import deque
from typing import NamedTuple

RECENT_EPISODES = 100


class Update(NamedTuple):
    seconds: float
    """Since launch."""
    steps: int
    episodes: int
    mean_return: float | None


class Updates(list):
    """Headrace reports its mean return. A peer reports each return, and the mean is taken here."""

    def __init__(self, path, steps_per_update=None):
        """With a replay buffer, actors may be ahead, so steps are counted from the updates."""
        self.parameters = None
        self.own_settings = {}
        """A peer reports these where it departs from the recipe."""
        self._steps_per_update = steps_per_update
        self._path, self._offset = path, 0
        self._episodes, self._returns = 0, deque(maxlen=RECENT_EPISODES)

    def read(self, seconds):
        if not self._path.exists() or self._path.stat().st_size == self._offset:
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole_lines = [line for line in file if line.endswith(b"\n")]
        for line in whole_lines:
            self._offset += len(line)
            self._note(json.loads(line), seconds)

    def _note(self, report, seconds):
        self.parameters = report.get("parameters", self.parameters)
        self.own_settings |= report.get("own_settings", {})
        self._returns.extend(returns := report.get("returns", ()))
        self._episodes += len(returns)
        if "steps" in report:
            mean = statistics.fmean(self._returns) if self._returns else report.get("mean_return")
            episodes = report.get("episodes", self._episodes)
            steps = report["steps"]
            if self._steps_per_update and "updates" in report:
                steps = round(report["updates"] * self._steps_per_update)
            self.append(Update(seconds, steps, episodes, mean))

    def window(self, warm_up, seconds):
        """The first updates after the warm-up that span `seconds`, or None until there are such."""
        steady = [update for update in self if update.seconds >= self[0].seconds + warm_up]
        return steady if steady[1:] and steady[-1].seconds - steady[0].seconds >= seconds else None

    def first_to_reach(self, goal):
        counted = (update for update in self if update.episodes >= RECENT_EPISODES)
        return next((update for update in counted if update.mean_return >= goal), None)
