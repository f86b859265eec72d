"""Copies of a game that are stepped in turn, each rebuilt alone if it fails."""

import contextlib
import itertools
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...core.errors import ConfigError
from ...core.seeding import seed_everything
from ...core.spaces import GLOBAL_STATE, EnvConfig, Spaces
from ...core.stopping import keeping_handlers
from .. import sentry
from ..conversion import MASK_KEY, Conversion, numbers_in
from ..failures import (
    FAILURES,
    FAIR_STEPS,
    FailureLog,
    MismatchError,
    Strikes,
    Watchdog,
    explaining,
    raise_unless_failure,
)
from ..names import derive_seed
from ..vector import Array, Arrays, row_of
from .building import build_game, find_maker
from .describing import describe_game
from .rounds import Asked, Outcome, Result, Round
from .turns import Turn


class _Slot:
    """One game, through all its rebuilds."""

    def __init__(self, number: int, seed: int, rendering: bool) -> None:
        self.number = number
        self.seeds = (derive_seed(seed, number, life) for life in itertools.count())
        self.rendering = rendering
        self.game: Any = None
        self.turns: list[Turn] = []
        self.state: Any = None
        self.steps = 0
        """Since it was built."""
        self.begin_episode()

    def begin_episode(self) -> None:
        self.returns: defaultdict[str, float] = defaultdict(float)
        self.moves: Counter[str] = Counter()
        self.infos: dict[str, Any] = {}
        self.open: dict[str, tuple[Arrays, int]] = {}
        """The agents whose last move has no outcome yet, and the row that they made it on."""

    def result(self) -> Result:
        columns = defaultdict(list)
        for name, value in (pair for info in self.infos.values() for pair in info.items()):
            columns[name].append(value)
        info = {name: statistics.fmean(values) for name, values in columns.items()}
        return Result(self.number, dict(self.returns), max(self.moves.values(), default=0), info)


class Games:
    def __init__(
        self,
        config: EnvConfig,
        spaces: Spaces | None,
        count: int,
        seed: int,
        rendering: bool = False,
        plays_on: bool = True,
    ) -> None:
        """With no `spaces`, it finds them. Unless it `plays_on`, a game that ends stays over."""
        self._config = config
        self._plays_on = plays_on
        self._owner = os.getpid()
        self._watchdog = Watchdog(config.timeout_seconds)
        self._strikes = Strikes(config.id, FailureLog(config.id))
        self._slots = [_Slot(i, seed, rendering and i == 0) for i in range(count)]
        self._settings_work = False
        self._masked: set[str] = set()
        self._wants_state = False
        with contextlib.ExitStack() as unless_ready:
            unless_ready.callback(self.close)
            for slot in self._slots:
                self._start(slot)
            self.spaces = self._check_spaces(spaces)
            unless_ready.pop_all()
        self._agents = self.spaces.agents
        groups = self.spaces.policies
        self._policies = {agent: name for name, group in groups.items() for agent in group.agents}
        self._places = {agent: place for place, agent in enumerate(self._agents)}
        self._conversions = {name: Conversion(group.spaces) for name, group in groups.items()}

    @property
    def is_turn_based(self) -> bool:
        return hasattr(self._slots[0].game.env, "agent_iter")

    def describe_again(self) -> Spaces:
        """With masks for just those agents whose `info` has had one so far."""
        return describe_game(self._slots[0].game, self._config, self._masked)

    def _check_spaces(self, spaces: Spaces | None) -> Spaces:
        game = self._slots[0].game
        if spaces is None:
            return describe_game(game, self._config, game.agents)
        groups = (g for g in spaces.policies.values() if g.spaces.mask_source == "info")
        found = describe_game(game, self._config, {a for group in groups for a in group.agents})
        if difference := found.difference(spaces, "here", "in the run"):
            raise ConfigError(f"{self._config.id} has other spaces than the run: {difference}.")
        return spaces

    def reset(self) -> Round:
        """Call it once, before the first step."""
        self._wants_state = self._config.global_state
        for slot in self._slots:
            with self._watchdog:
                self._tell(slot, slot.turns)
        return self._ask(Round(), self._slots)

    def step(self, answers: Iterable[tuple[Asked, Arrays]]) -> Round:
        """Takes actions for all the seats that were asked, in any number of parts."""
        chosen: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        for asked, arrays in answers:
            actions = self._conversions[asked.policy].actions(arrays)
            for seat, action in zip(asked.seats.tolist(), actions, strict=True):
                number, place = divmod(seat, len(self._agents))
                chosen[number][self._agents[place]] = action
        now = Round()
        slots = [self._slots[number] for number in sorted(chosen)]
        for slot in slots:
            try:
                with self._watchdog:
                    self._tell(slot, slot.game.step(chosen[slot.number]))
            except FAILURES as error:
                self._cut_off(slot, now)
                self._rebuild(slot, error)
                continue
            slot.steps += 1
            slot.moves.update(chosen[slot.number].keys())
            if not self._settle(slot, now):
                self._finish(slot, now)
        return self._ask(now, slots)

    def unfinished(self) -> list[Result]:
        """The games that are going on, as they stand."""
        return [slot.result() for slot in self._slots if slot.open]

    def render(self) -> Array:
        with explaining(f"Rendering {self._config.id}"), self._watchdog.building():
            return np.array(self._slots[0].game.env.render(), np.uint8)[..., :3]

    def close(self) -> None:
        for slot in self._slots:
            self._close(slot)
        self._watchdog.close()

    def _tell(self, slot: _Slot, turns: list[Turn]) -> None:
        slot.turns = turns
        if self._wants_state:
            slot.state = np.array(slot.game.env.state(), np.float32)

    def _seat(self, slot: _Slot, agent: str) -> tuple[str, int]:
        if agent not in self._places:
            raise MismatchError(f"{agent!r} joined the game, but is not in `possible_agents`.")
        return self._policies[agent], slot.number * len(self._agents) + self._places[agent]

    def _settle(self, slot: _Slot, now: Round) -> bool:
        """Gives each reward to its agent's last move. Returns whether the game goes on."""
        goes_on = False
        for turn in slot.turns:
            agent = turn.agent
            has_ended = turn.terminated or turn.truncated
            goes_on = goes_on or not has_ended
            if turn.reward:
                slot.returns[agent] += turn.reward
            if agent not in slot.open:  # what comes before its first move, no move has earned
                continue
            policy, seat = self._seat(slot, agent)
            final = None
            if turn.truncated and turn.observation is None:
                final = row_of(*slot.open[agent])
            elif turn.truncated:
                final = row_of(self._convert(policy, [(slot, turn)]), 0)
            now.outcomes.append(Outcome(policy, seat, turn.reward, turn.terminated, final))
            if has_ended:
                slot.infos[agent] = numbers_in(turn.info)
                del slot.open[agent]
        return goes_on

    def _finish(self, slot: _Slot, now: Round) -> None:
        now.outcomes += [Outcome(*self._seat(slot, agent), 0.0, True) for agent in slot.open]
        now.results.append(slot.result())
        self._strikes.clear()
        slot.begin_episode()
        if self._plays_on:
            try:
                with self._watchdog:
                    self._reset(slot, None)
            except FAILURES as error:
                self._rebuild(slot, error)

    def _cut_off(self, slot: _Slot, now: Round) -> None:
        for agent, seen in slot.open.items():
            now.outcomes.append(Outcome(*self._seat(slot, agent), 0.0, final=row_of(*seen)))
        now.failed.append(slot.number)
        slot.begin_episode()

    def _ask(self, now: Round, slots: Iterable[_Slot]) -> Round:
        waiting: defaultdict[str, list[tuple[_Slot, Turn]]] = defaultdict(list)
        for slot in slots:
            for turn in slot.turns:
                if not (turn.terminated or turn.truncated):
                    waiting[self._seat(slot, turn.agent)[0]].append((slot, turn))
        for policy, turns in waiting.items():
            seen = self._convert(policy, turns)
            seats = np.array([self._seat(slot, turn.agent)[1] for slot, turn in turns])
            starts = np.array([turn.agent not in slot.open for slot, turn in turns])
            now.asked.append(Asked(policy, seats, seen, starts))
            for row, (slot, turn) in enumerate(turns):
                slot.open[turn.agent] = (seen, row)
                slot.returns.setdefault(turn.agent, 0.0)
        return now

    def _convert(self, policy: str, turns: list[tuple[_Slot, Turn]]) -> Arrays:
        masks = [turn.info.get(MASK_KEY) for _, turn in turns]
        self._masked.update(turn.agent for _, turn in turns if MASK_KEY in turn.info)
        seen = self._conversions[policy].observations([t.observation for _, t in turns], masks)
        if self._wants_state:
            seen[GLOBAL_STATE] = np.stack([slot.state.ravel() for slot, _ in turns])
        return seen

    def _start(self, slot: _Slot) -> None:
        while True:
            try:
                with keeping_handlers(sentry.INTERRUPT), self._watchdog.building():
                    seed = next(slot.seeds)
                    find_maker(self._config.id)  # importing it may seed or draw
                    seed_everything(derive_seed(seed, 1))
                    slot.game = build_game(self._config, slot.rendering)
                    self._settings_work = True
                    seed_everything(derive_seed(seed, 2))
                    return self._reset(slot, seed)
            except FAILURES as error:
                if isinstance(error, ConfigError) and not self._settings_work:
                    raise
                self._discard(slot, error)

    def _reset(self, slot: _Slot, seed: int | None) -> None:
        self._tell(slot, slot.game.reset(seed))
        if all(turn.terminated or turn.truncated for turn in slot.turns):
            raise RuntimeError("no agent is to move after reset")

    def _rebuild(self, slot: _Slot, error: BaseException) -> None:
        self._discard(slot, error)
        self._start(slot)

    def _discard(self, slot: _Slot, error: BaseException) -> None:
        raise_unless_failure(error, self._owner)
        if slot.steps >= FAIR_STEPS:
            self._strikes.clear()
        self._close(slot)
        self._strikes.add_error(slot, error)

    def _close(self, slot: _Slot) -> None:
        game = slot.game
        slot.game = None
        slot.steps = 0
        if game is not None:
            with contextlib.suppress(*FAILURES), self._watchdog:
                game.env.close()
