"""Gives as rows the outside simulators that have called: those of `env.id: remote`, and of `serve`.

A server hands over each simulator's calls from its event loop, and the rollout takes them on its
own thread. A simulator keeps one row from its first episode until it leaves.
"""

import asyncio
import contextlib
import queue
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium
import numpy as np

from ..core.codec import Array
from ..core.errors import ConfigError, RefusedError
from ..core.space_config import SpaceConfig
from ..core.spaces import EnvConfig, MaskSource, Spaces
from ..core.stopping import POLL_SECONDS
from .conversion import Conversion
from .describe import describe
from .failures import MismatchError
from .rows import NO_IDS, NO_OUTCOMES, Arrays, Environments, Episode, Outcomes, Rows, Step, select

_NO_ROW = -1


def declared_spaces(config: EnvConfig) -> Spaces:
    """Returns the spaces that `env.observation_space` and `env.action_space` describe."""
    if not (config.observation_space and config.action_space):
        raise ConfigError(
            "With env.id: remote, set env.observation_space and env.action_space, as in "
            "{type: box, low: [-1, -1], high: [1, 1]} and {type: discrete, n: 3}."
        )
    observations, actions = map(_build, (config.observation_space, config.action_space))
    source: MaskSource | None = "info" if config.action_space.masked else None
    spaces = describe(observations, actions, config.action_masks, source)
    if config.observation_space.masked or (config.action_space.masked and not spaces.mask_source):
        raise ConfigError(
            "`masked` is for an env.action_space with choices or bits, and needs env.action_masks."
        )
    return spaces


def _build(space: SpaceConfig) -> gymnasium.Space[Any]:
    kinds = gymnasium.spaces
    inner = {key: _build(each) for key, each in space.spaces.items()}
    match space.type:
        case "box":
            low, high = (bound.astype(space.dtype) for bound in space.bounds())
            return kinds.Box(low, high, dtype=low.dtype.type)
        case "discrete":
            return kinds.Discrete(space.n or 0, start=space.start)
        case "multi_discrete":
            return kinds.MultiDiscrete(list(space.nvec), start=[space.start] * len(space.nvec))
        case "multi_binary":
            return kinds.MultiBinary(space.n or space.shape or ())
        case "dict":
            return kinds.Dict(inner)
        case "tuple":
            return kinds.Tuple(inner.values())


@dataclass(eq=False, slots=True)
class Simulator:
    """This is what the rollout's thread knows of one connected simulator."""

    row: int = _NO_ROW
    is_playing: bool = False
    is_evaluating: bool = False
    is_scored: bool = False
    total: float = 0.0
    length: int = 0


@dataclass(eq=False, slots=True)
class Call:
    """A call is one request of a simulator, with values that are known to fit its spaces."""

    simulator: Simulator
    kind: Literal["begin", "step", "end", "leave"]
    observation: Any = None
    mask: Array | None = None
    reward: float = 0.0
    taken: Any = None
    """This action was applied in place of the one that the policy chose."""
    truncated: bool = False
    info: dict[str, float] = field(default_factory=dict)
    name: str = ""
    is_evaluation: bool = False
    is_resumed: bool = False
    answer: "asyncio.Future[Any] | None" = None


class Simulators(Environments):
    """These environments step themselves. `ask` and `leave` are for the server's event loop."""

    def __init__(self, spaces: Spaces, copies: int, unread: Collection[str] = ()) -> None:
        """Prepares `copies` rows. Simulators need not send the observation parts in `unread`."""
        self.spaces = spaces
        self.copies = copies
        self.unread = unread
        self.names = [""] * copies
        """Each row has the name of the simulator that last began an episode in it."""
        self.steps = self.episodes = self.overrides = self.broken_episodes = 0
        # A mask comes beside the observation, wherever the run's own environment had it.
        source = "info" if spaces.mask_source else None
        self._conversion = Conversion(spaces.model_copy(update={"mask_source": source}), unread)
        self._calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._free_rows = list(reversed(range(copies)))
        """The row that was freed last is at the end, and is given out first."""
        self._by_row: dict[int, Simulator] = {}
        self._waiting: dict[int, Call] = {}
        self._has_begun = False

    @property
    def connected(self) -> int:
        return len(self._by_row)

    async def ask(self, call: Call) -> Any:
        """Returns the action that answers a call, or None for the end of an episode."""
        call.answer = asyncio.get_running_loop().create_future()
        self._calls.put(call)
        return await call.answer

    def leave(self, simulator: Simulator) -> None:
        self._calls.put(Call(simulator, "leave"))

    def receive(self) -> Step:
        """Returns all that simulators have sent. After a short wait, that may be nothing."""
        calls = self._take_calls()
        shown, arrays = self._convert([call for call in calls if call.observation is not None])
        places = {call: place for place, call in enumerate(shown)}
        acting, answered, abandoned = [], [], []
        episodes: list[Episode] = []
        for call in calls:
            if call.observation is not None and call not in places:  # it was refused
                continue
            simulator = call.simulator
            if call.kind in ("step", "end"):
                answered.append(call)
                episodes += self._count_step(call)
            elif simulator.is_playing:
                abandoned.append(call)
                self.broken_episodes += 1
            if call.kind == "begin":
                self._begin_episode(call)
            simulator.is_playing = call.kind in ("begin", "step")
            if simulator.is_playing:
                acting.append(call)
            elif call.kind == "leave":
                del self._by_row[simulator.row]
                self._free_rows.append(simulator.row)
        self._waiting = {call.simulator.row: call for call in acting}
        ends = [call for call in answered if call.kind == "end"]
        lasts = {c.simulator.row: select(arrays, places[c]) for c in ends if c in places}
        if len(acting) < len(shown):
            arrays = select(arrays, np.array([places[call] for call in acting], np.int64))
        outcomes = self._outcomes(answered, lasts)._replace(abandoned=_ids(abandoned))
        evaluating = _ids([call for call in acting if call.simulator.is_evaluating])
        _answer([(call, None) for call in ends])
        return Step({"": Rows(_ids(acting), arrays, outcomes)}, episodes, evaluating=evaluating)

    def _take_calls(self) -> list[Call]:
        """Returns the calls that have come, by row. A second call for a row is left for later."""
        arrived = []
        with contextlib.suppress(queue.Empty):
            arrived.append(self._calls.get(timeout=POLL_SECONDS if self._has_begun else 0))
            arrived += [self._calls.get() for _ in range(self._calls.qsize())]
        self._has_begun = True
        by_row: dict[int, Call] = {}
        for call in arrived:
            simulator = call.simulator
            if simulator.row == _NO_ROW:
                if call.kind == "leave" or (call.answer and call.answer.cancelled()):
                    continue
                if self._free_rows:  # if not, a simulator is about to leave
                    self._seat(simulator, call.name)
            if simulator.row == _NO_ROW or simulator.row in by_row:
                self._calls.put(call)
            else:
                by_row[simulator.row] = call
        return [by_row[row] for row in sorted(by_row)]

    def _seat(self, simulator: Simulator, name: str) -> None:
        """Gives a simulator the row that it had before if it can, with its unfinished unroll."""
        own = (row for row in reversed(self._free_rows) if self.names[row] == name)
        simulator.row = next(own, self._free_rows[-1])
        self._free_rows.remove(simulator.row)
        self._by_row[simulator.row] = simulator

    def _convert(self, calls: list[Call]) -> tuple[list[Call], Arrays]:
        """Returns the calls whose observations fit, and those as arrays. It refuses the others."""
        if not calls:
            return [], {}
        try:
            raws, masks = [call.observation for call in calls], [call.mask for call in calls]
            return calls, self._conversion.observations(raws, masks)
        except MismatchError as error:
            if len(calls) == 1:
                _answer([(calls[0], RefusedError(str(error)))])
                return [], {}
        return self._convert([call for call in calls if self._convert([call])[0]])

    def _begin_episode(self, call: Call) -> None:
        simulator = call.simulator
        self.names[simulator.row] = call.name
        simulator.is_evaluating = call.is_evaluation
        simulator.is_scored = not call.is_resumed
        simulator.total, simulator.length = 0.0, 0

    def _count_step(self, call: Call) -> Iterable[Episode]:
        """Adds a step to its episode, and returns that episode if it has ended whole."""
        simulator = call.simulator
        simulator.total += call.reward
        simulator.length += 1
        self.steps += 1
        self.overrides += call.taken is not None
        if call.kind != "end" or not simulator.is_scored:
            return ()
        self.episodes += 1
        return [_episode_of(simulator)._replace(info=call.info)]

    def _outcomes(self, calls: Sequence[Call], lasts: dict[int, Arrays]) -> Outcomes:
        if not calls:
            return NO_OUTCOMES
        heads = self._conversion.heads
        return Outcomes(
            _ids(calls),
            rewards=np.array([call.reward for call in calls], np.float32),
            terminated=np.array([call.kind == "end" and not call.truncated for call in calls]),
            truncated=np.array([call.truncated for call in calls]),
            last_observations=lasts,
            taken={c.simulator.row: heads(c.taken) for c in calls if c.taken is not None},
        )

    def send(self, policy: str, ids: Array, actions: Arrays) -> None:
        calls = map(self._waiting.pop, ids.tolist())
        _answer(list(zip(calls, self._conversion.actions(actions), strict=True)))

    def unfinished(self) -> list[Episode]:
        return [_episode_of(each) for each in self._by_row.values() if each.is_playing]

    def render(self) -> Array:
        raise ConfigError("An outside simulator cannot be rendered.")

    def close(self) -> None:
        """Does nothing, since the connections are the server's."""


def _episode_of(simulator: Simulator) -> Episode:
    return Episode(
        simulator.row, simulator.total, simulator.length, is_evaluation=simulator.is_evaluating
    )


def _ids(calls: Sequence[Call]) -> Array:
    return np.array([call.simulator.row for call in calls], np.int64) if calls else NO_IDS


def _answer(results: list[tuple[Call, Any]]) -> None:
    """Gives each call its action or its error, and wakes the event loop only once."""

    def settle() -> None:
        for call, result in results:
            if not call.answer or call.answer.done():  # the simulator has gone
                continue
            if isinstance(result, RefusedError):
                call.answer.set_exception(result)
            else:
                call.answer.set_result(result)

    if results and (first := results[0][0].answer):
        first.get_loop().call_soon_threadsafe(settle)
