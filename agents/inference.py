"""What runs a policy for an actor, in its own process or in another. It imports no torch."""

from typing import Any, NamedTuple, Protocol

from ..core.codec import Array
from .config import Extra

Arrays = dict[str, Array]


class Briefing(NamedTuple):
    """What an actor needs to know of a policy before its first step."""

    exploration: Arrays
    """One row for each environment. The policy gets them back among its observations."""
    reported: range
    """The environments whose returns tell how good the policy is."""
    extras: dict[str, Extra]
    """What trajectories hold besides the usual fields."""


class Answer(NamedTuple):
    """One row for each environment."""

    actions: Arrays
    records: Arrays
    """`log_prob` and the extras."""
    state: Array | None
    version: int
    """Of the weights that chose."""


class Loadable(Protocol):
    def load(self, tensors: dict[str, Any], version: int) -> None: ...


class Inference(Loadable, Protocol):
    """It holds nothing of an episode, so any number of actors may share one, and lose it."""

    def brief(self, envs: int, ticket: int) -> Briefing: ...

    def act(self, observations: Arrays, state: Array | None, greedy: bool) -> Answer: ...

    def priorities(self, unroll: Arrays) -> Array | None: ...
