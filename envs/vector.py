"""The one interface to all environments. It hides how they reset, and how they fail."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..core.spaces import Spaces

Array = NDArray[Any]
Arrays = dict[str, Array]
"""By the names in `Spaces`, with the types and shapes that it gives."""


class Step(NamedTuple):
    """One row for each environment. The arrays are valid until the next step."""

    observations: Arrays
    """What to act on next. Where an episode ended, the first observation of the next one."""
    rewards: Array
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    """Cut short by a limit or a failure. Never true together with `terminated`."""
    final_observations: dict[int, Arrays]
    """The last observation of each truncated episode, by environment."""
    failed: tuple[int, ...] = ()
    """Those that were rebuilt. Each is truncated at its last good observation, with no reward,
    unless its episode had ended properly and only the reset after it failed."""
    scores: Array | None = None
    """The game's own points, where `rewards` are clipped."""
    plays_on: NDArray[np.bool_] | None = None
    """Where only a life ended. The episode is over for learning, but the game goes on."""
    infos: Mapping[int, Mapping[str, float]] = {}
    """The numbers in the last `info` of each episode that ended, by environment."""

    @property
    def size(self) -> int:
        return len(self.rewards)

    @property
    def points(self) -> Array:
        """What reported returns are the sums of."""
        return self.rewards if self.scores is None else self.scores

    @property
    def is_over(self) -> NDArray[np.bool_]:
        """Where a whole game ended."""
        ended = self.terminated | self.truncated
        return ended if self.plays_on is None else ended & ~self.plays_on


class VectorEnv(Protocol):
    spaces: Spaces

    def reset(self) -> Arrays: ...

    def step(self, actions: Arrays) -> Step: ...

    def render(self) -> Array:
        """The first environment, as uint8 (height, width, 3). Needs `rendering=True`."""

    def close(self) -> None: ...


def row_of(arrays: Arrays, index: int) -> Arrays:
    """A copy of one environment's row of each array."""
    return {name: array[index].copy() for name, array in arrays.items()}
