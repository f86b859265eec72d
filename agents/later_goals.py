"""Gives each trajectory some goals that its episode achieved later, for hindsight replay.

With those, the learner can relabel a trajectory alone, whoever wrote it and wherever it is stored.
"""

from collections import defaultdict, deque
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ..core.codec import Array
from ..core.spaces import ACHIEVED_GOAL
from ..envs.rows import Arrays
from .fields import final_name

ItemT = TypeVar("ItemT")


class _Held(NamedTuple, Generic[ItemT]):
    item: ItemT
    fields: Arrays
    later: list[Array]
    """Each entry has the goals that the steps of one later trajectory achieved."""


class LaterGoals(Generic[ItemT]):
    """This class holds trajectories back until their episode ends, or `horizon` steps follow."""

    def __init__(self, horizon: int, seed: int) -> None:
        self._horizon = horizon
        self._random = np.random.default_rng(seed)
        self._held: defaultdict[int, deque[_Held[ItemT]]] = defaultdict(deque)

    def add(self, row: int, fields: Arrays, item: ItemT) -> list[ItemT]:
        """Takes a row's next trajectory, and returns the items whose `fields` are now complete."""
        ended = fields["terminated"] | fields["truncated"]
        achieved = fields[ACHIEVED_GOAL][-len(ended) :]
        if ended.any():
            last = fields[final_name(ACHIEVED_GOAL)][:1]
            achieved = np.concatenate((achieved[: ended.argmax()], last))
        held = self._held[row]
        for earlier in held:
            earlier.later.append(achieved)
        released = []
        while held and (ended.any() or sum(map(len, held[0].later)) >= self._horizon):
            released.append(self._complete(held.popleft()))
        held.append(_Held(item, fields, []))
        return [*released, self._complete(held.pop())] if ended[-1] else released

    def release_all(self) -> list[ItemT]:
        """Returns the items that are held, with the later goals that they have so far."""
        return [self._complete(each) for row in list(self._held) for each in self._held.pop(row)]

    def _complete(self, held: _Held[ItemT]) -> ItemT:
        goals = held.fields["later_goals"]
        later = np.concatenate([goals[:0], *held.later])[: self._horizon]
        held.fields["later_steps"][0] = len(later)
        # One goal is drawn from each equal part of the later steps.
        places = (np.arange(len(goals)) + self._random.random(len(goals))) / len(goals)
        goals[:] = later[(places * len(later)).astype(np.int64)] if len(later) else 0
        return held.item
