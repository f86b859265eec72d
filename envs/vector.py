"""The one interface to all environments. It hides how they reset."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..core.spaces import Spaces

Array = NDArray[Any]


class Step(NamedTuple):
    """Every row is a real transition. The arrays are valid until the next step."""

    observations: Array
    """What to act on next. Where an episode ended, the first observation of the next one."""
    rewards: Array
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    """Cut short by a limit. Never true together with `terminated`."""
    final_observations: dict[int, Array]
    """The last observation of each truncated episode, by environment."""


class VectorEnv(Protocol):
    spaces: Spaces

    def reset(self) -> Array: ...

    def step(self, actions: NDArray[np.int64]) -> Step: ...

    def close(self) -> None: ...
