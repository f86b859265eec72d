"""The one interface to all environments: they give rows that must act, and take their actions.

A row is one agent in one copy of the environment. Each policy numbers its own rows, as
`copy x its agents + agent`, so with a single agent a row's id is the number of its copy. Ids
always come in ascending order.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..core.codec import Array
from ..core.spaces import Spaces, mask_name

Arrays = dict[str, Array]
"""Arrays by the names in `Spaces`, with the types and shapes that it gives.

Where `EnvRequest.keeps_tensors` is set, an observation may be a tensor on the simulator's device.
"""

NO_IDS = np.empty(0, np.int64)


class Outcomes(NamedTuple):
    """What came of the last action of some rows. Each array has an entry for each id."""

    ids: Array
    rewards: Array
    terminated: Array
    truncated: Array
    """True where a limit or a failure cut the episode short. It excludes `terminated`."""
    last_observations: Mapping[int, Arrays] = {}
    """The last observation of each episode that ended, by id, unless the environment had none."""
    scores: Array | None = None
    """Atari's own points, where `rewards` are clipped."""
    plays_on: Array | None = None
    """True where Atari ended only a life: the episode is over for learning, but not the game."""
    taken: Mapping[int, Arrays] = {}
    """The action that an outside simulator applied in place of the policy's, by id."""
    abandoned: Array = NO_IDS
    """Other rows, whose last action will never have an outcome. Their episodes end before it."""

    @property
    def ended(self) -> Array:
        return np.logical_or(self.terminated, self.truncated)

    @property
    def ended_ids(self) -> Array:
        if np.count_nonzero(self.terminated) or np.count_nonzero(self.truncated):
            return np.asarray(self.ids[self.ended])
        return NO_IDS

    @property
    def points(self) -> Array:
        """Returns the rewards that reported returns are the sums of."""
        return self.rewards if self.scores is None else self.scores

    @property
    def is_game_over(self) -> Array:
        return self.ended if self.plays_on is None else self.ended & ~self.plays_on

    def of(self, chosen: Array) -> "Outcomes":
        """Returns the outcomes for which `chosen` is true."""
        ids, rewards, terminated, truncated = (column[chosen] for column in self[:4])
        scores, plays_on = (None if column is None else column[chosen] for column in self[5:7])
        last = self.last_observations
        return Outcomes(ids, rewards, terminated, truncated, last, scores, plays_on, *self[7:])

    @classmethod
    def of_failure(cls, ids: Array) -> "Outcomes":
        """Returns truncations with no reward, for rows whose environment was lost."""
        count = len(ids)
        return cls(ids, np.zeros(count, np.float32), np.zeros(count, bool), np.ones(count, bool))


NO_OUTCOMES = Outcomes.of_failure(NO_IDS)


class Rows(NamedTuple):
    """One policy's part of a step. A row with an outcome that did not end must act again."""

    ids: Array
    """The rows that must act now."""
    observations: Arrays
    """What those rows see. Where an episode has just ended, that is the start of the next."""
    outcomes: Outcomes = NO_OUTCOMES


class Episode(NamedTuple):
    """The result of a whole episode of one copy."""

    copy: int
    total: float
    """The return. In a game, it is the mean over the agents that took part."""
    length: int
    """The number of steps. In a game, it is the most that any agent took."""
    info: Mapping[str, float] = {}
    """The numbers in the last `info`."""
    returns: Mapping[str, float] = {}
    """The return of each agent of a game."""
    last_frame: Array | None = None
    """The final position of a game that is being rendered."""
    unwrapped_total: float | None = None
    """The return by the environment's own rewards, where a wrapper may have changed them."""
    is_evaluation: bool = False
    """True if an outside simulator marked it as one to be scored, and not trained on."""


class Step(NamedTuple):
    """All that happened since the last step. Its arrays are valid until the next."""

    rows: Mapping[str, Rows]
    """The rows by the name of their policy, which outside a game is ""."""
    episodes: Sequence[Episode] = ()
    failed: Sequence[int] = ()
    """The copies that were rebuilt. An episode that a failure cut short is not in `episodes`."""
    evaluating: Array = NO_IDS
    """The rows that must act greedily, and not be trained on, as an outside simulator has asked."""


class Environments(abc.ABC):
    """Copies of an environment, which reset by themselves and hide how they fail."""

    spaces: Spaces
    copies: int
    """The number of copies, which a batched simulator may have chosen itself."""

    @abc.abstractmethod
    def receive(self) -> Step:
        """Applies the actions that were sent, and returns the rows that are ready to act.

        The first call returns the first observations. Before each later one, send an action for
        every row of the step before.
        """

    @abc.abstractmethod
    def send(self, policy: str, ids: Array, actions: Arrays) -> None:
        """Takes the actions of some rows. Only in a game may a step's rows come in parts."""

    def send_random_actions(self, step: Step, random: np.random.Generator) -> None:
        """Sends a random action that its masks allow for every row of the step."""
        for policy, rows in step.rows.items():
            if len(rows.ids):
                spaces = self.spaces.policies[policy].spaces if policy else self.spaces
                self.send(policy, rows.ids, random_actions(spaces, rows.observations, random))

    @abc.abstractmethod
    def unfinished(self) -> list[Episode]:
        """Returns the episodes that are going on, as they stand."""

    @abc.abstractmethod
    def render(self) -> Array:
        """Returns an image of the first copy, as uint8 of shape (height, width, 3)."""

    @abc.abstractmethod
    def close(self) -> None: ...


class ReturnCounter:
    """Sums the rewards of single-agent copies that all step together."""

    def __init__(self, count: int) -> None:
        self._totals = np.zeros(count)
        self._steps = 0
        self._started_at = np.zeros(count, np.int64)

    def add(
        self,
        outcomes: Outcomes,
        infos: Mapping[int, Mapping[str, float]],
        failed: Sequence[int] = (),
        unwrapped_totals: Mapping[int, float | None] = {},
    ) -> list[Episode]:
        """Returns the episodes that ended properly, which are those with an entry in `infos`."""
        with np.errstate(all="ignore"):  # an environment may have set NumPy to raise
            self._totals += outcomes.points
        self._steps += 1
        episodes = [
            self._episode(copy, info, unwrapped_totals.get(copy)) for copy, info in infos.items()
        ]
        for copy in (*infos, *failed):
            self._totals[copy] = 0
            self._started_at[copy] = self._steps
        return episodes

    def skip_step(self, copies: Array) -> None:
        """Leaves the last step out of these copies' episodes, which it only began."""
        self._started_at[copies] = self._steps

    def unfinished(self) -> list[Episode]:
        return [self._episode(copy, {}, None) for copy in range(len(self._totals))]

    def _episode(self, copy: int, info: Mapping[str, float], unwrapped: float | None) -> Episode:
        length = self._steps - int(self._started_at[copy])
        return Episode(copy, float(self._totals[copy]), length, info, unwrapped_total=unwrapped)


def select(arrays: Arrays, rows: Array | int) -> Arrays:
    """Returns those rows of each array."""
    return {name: array[rows] for name, array in arrays.items()}


def concatenate(parts: Sequence[Arrays]) -> Arrays:
    """Joins the rows of arrays with the same name. Empty parts are left out."""
    parts = list(filter(None, parts)) or [{}]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def random_actions(spaces: Spaces, observations: Arrays, random: np.random.Generator) -> Arrays:
    """Returns a uniformly random action for each row, among those that its masks allow."""
    count = len(next(iter(observations.values())))
    actions = {}
    for name, head in spaces.actions.items():
        draws = random.random((count, head.size), np.float32)
        allowed = observations.get(mask_name(name), True)
        if head.kind == "choice":
            actions[name] = np.where(allowed, draws, -1).argmax(1)
        else:
            actions[name] = (draws < 0.5) & allowed if head.kind == "bits" else 2 * draws - 1
    return actions
