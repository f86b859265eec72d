"""Steps copies of a game of several agents. A step's rows are the agents whose turn it is."""

import contextlib
import functools
import itertools
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..core.codec import Array
from ..core.errors import HeadraceError
from ..core.seeding import seed_everything
from ..core.spaces import GLOBAL_STATE, Spaces
from .conversion import MASK_KEY, Conversion, Numbers, numbers_in
from .copies import Copies, Copy, EnvRequest
from .failures import FAILURES, MismatchError, Report, Watchdog, explaining
from .game_nature import find_nature
from .names import derive_seed
from .pettingzoo_env import Turn, build_game, describe_game
from .rows import NO_IDS, NO_OUTCOMES, Arrays, Episode, Outcomes, Rows, Step
from .wrappers import Wrapped

_RANDOM_MOVES = 3000
_ENOUGH_DECIDED_GAMES = 32
_MAX_SEARCH_MOVES = 20_000
_MAX_SEARCH_SECONDS = 20.0
"""Random play goes on to these limits until it sees a reward, which in chess takes many games."""


class _Outcome(NamedTuple):
    reward: float
    terminated: bool
    truncated: bool
    last_observation: Arrays | None = None


class _GameCopy(Copy):
    def __init__(self, index: int, seeds: Iterator[int], rendering: bool) -> None:
        super().__init__(index, seeds, rendering)
        self.turns: list[Turn] = []
        self.global_state: Any = None
        self.begin_episode()

    def begin_episode(self) -> None:
        self.returns: defaultdict[str, float] = defaultdict(float)
        self.moves: Counter[str] = Counter()
        self.last_infos: list[Numbers] = []
        self.awaiting: dict[str, None] = {}
        """The agents whose last action has no outcome yet."""
        self.departed: dict[str, _Outcome] = {}
        """The outcomes of agents that have left. They are held back, since rewards may follow."""

    def episode(self) -> Episode:
        columns = defaultdict(list)
        for name, value in (pair for info in self.last_infos for pair in info.items()):
            columns[name].append(value)
        unwrapped = self.wrapped.unwrapped_return()
        return Episode(
            self.index,
            total=sum(self.returns.values()) / len(self.returns),
            length=max(self.moves.values(), default=0),
            info={name: statistics.fmean(values) for name, values in columns.items()},
            returns=dict(self.returns),
            unwrapped_total=None if unwrapped is None else unwrapped / len(self.returns),
        )


class _OutcomeList:
    """Gathers one policy's outcomes during a step."""

    def __init__(self) -> None:
        self.entries: list[tuple[int, float, bool, bool]] = []
        self.last_observations: dict[int, Arrays] = {}

    def to_arrays(self) -> Outcomes:
        ids, rewards, terminated, truncated = map(np.array, zip(*sorted(self.entries), strict=True))
        with np.errstate(over="ignore"):  # the learner names a reward that is not finite
            rewards = rewards.astype(np.float32)
        return Outcomes(ids, rewards, terminated, truncated, self.last_observations)


class Games(Copies[_GameCopy]):
    def __init__(self, request: EnvRequest, watchdog: Watchdog, report: Report) -> None:
        copies = []
        for index, number in enumerate(request.separate_copies):
            seeds = map(functools.partial(derive_seed, request.seed, number), itertools.count())
            copies.append(_GameCopy(index, seeds, request.rendering))
        super().__init__(request, copies, watchdog, report)
        self._reads_state = False
        with contextlib.ExitStack() as unless_ready:
            unless_ready.callback(self.close)
            for copy in copies:
                self._start(copy)
            self._refuse_shared_copies()
            self.spaces = self._check_spaces(request)
            self._reads_state = self._config.global_state
            for copy in copies:
                with watchdog:
                    self._note_turns(copy, copy.turns)
            unless_ready.pop_all()
        groups = self.spaces.policies
        self._places = {
            agent: (policy, len(group.agents), place)
            for policy, group in groups.items()
            for place, agent in enumerate(group.agents)
        }
        self._conversions = {name: Conversion(group.spaces) for name, group in groups.items()}
        self._masked_by_info: set[str] = set()
        self._actions: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        self._outcomes: defaultdict[str, _OutcomeList] = defaultdict(_OutcomeList)

    def restart(self, seed: int) -> None:
        super().restart(seed)
        self._actions.clear()
        self._outcomes.clear()
        for copy in self._copies:
            copy.begin_episode()

    def send(self, policy: str, ids: Array, actions: Arrays) -> None:
        agents = self.spaces.policies[policy].agents
        converted = self._conversions[policy].actions(actions)
        for row, action in zip(ids.tolist(), converted, strict=True):
            copy, place = divmod(row, len(agents))
            self._actions[copy][agents[place]] = action

    def receive(self) -> Step:
        if not self._actions:
            return Step(self._rows_of(self._copies))
        stepped = [self._copies[index] for index in sorted(self._actions)]
        episodes = []
        failed = []
        for copy in stepped:
            actions = self._actions.pop(copy.index)
            try:
                with self._watchdog:
                    self._note_turns(copy, copy.env.step(actions))
            except FAILURES as error:
                self._end_episode(copy, is_terminal=False)
                self._rebuild(copy, error)
                failed.append(copy.index)
                continue
            copy.steps_since_built += 1
            copy.moves.update(actions.keys())
            if not self._note_outcomes(copy):
                last_frame = self.render() if copy.rendering else None
                episodes.append(copy.episode()._replace(last_frame=last_frame))
                self._end_episode(copy, is_terminal=True)
                if not self._next_episode(copy):
                    failed.append(copy.index)
        return Step(self._rows_of(stepped), episodes, failed)

    def unfinished(self) -> list[Episode]:
        return [copy.episode() for copy in self._copies]

    def render(self) -> Array:
        with explaining(f"Rendering {self._config.id}"), self._watchdog.building():
            return np.array(self._copies[0].env.env.render(), np.uint8)[..., :3]

    def explore(self) -> Spaces:
        """Plays at random for a moment, and returns the spaces with what that has shown.

        It shows which agents have a mask in `info`, a time limit, and the game's nature.
        """
        game = self._copies[0].env
        random = np.random.default_rng(0)
        steps: list[Mapping[str, float]] = []
        games: list[Mapping[str, float]] = []
        moves = 0
        has_rewards = False
        time_limit = None
        deadline = time.monotonic() + _MAX_SEARCH_SECONDS
        with contextlib.suppress(HeadraceError):  # training reports a game that fails
            seed_everything(0)
            self.restart(0)  # so that the run's seed cannot decide the game's nature
            step = self.receive()
            while sum(any(each.values()) for each in games) < _ENOUGH_DECIDED_GAMES and (
                moves < _RANDOM_MOVES
                or not (has_rewards or moves > _MAX_SEARCH_MOVES or time.monotonic() > deadline)
            ):
                self.send_random_actions(step, random)
                step = self.receive()
                outcomes = [rows.outcomes for rows in step.rows.values()]
                moves += max(1, sum(len(each.ids) for each in outcomes))
                steps.append(self._copies[0].env.last_rewards)
                has_rewards = has_rewards or any(steps[-1].values())
                games += [each.returns for each in step.episodes]
                if step.episodes and any(each.truncated.any() for each in outcomes):
                    time_limit = step.episodes[0].length
        spaces = describe_game(game, self._config, self._masked_by_info)
        nature, teams = find_nature(spaces.agents, steps, games)
        found = {"nature": nature, "teams": teams, "time_limit": time_limit}
        return spaces.model_copy(update=found)

    def _build(self, copy: _GameCopy) -> Any:
        game = build_game(self._config, copy.rendering)
        copy.wrapped = Wrapped(game.env, manages=False)
        return game

    def _reset(self, copy: _GameCopy, seed: int | None) -> None:
        self._note_turns(copy, copy.env.reset(seed))
        copy.wrapped.begin_episode()
        if all(turn.terminated or turn.truncated for turn in copy.turns):
            raise RuntimeError("no agent is to move after reset")

    def _check_spaces(self, request: EnvRequest) -> Spaces:
        game = self._copies[0].env
        if request.spaces is None:
            return describe_game(game, self._config, game.agents)
        groups = (g for g in request.spaces.policies.values() if g.spaces.mask_source == "info")
        masked = {agent for group in groups for agent in group.agents}
        request.check_spaces(describe_game(game, self._config, masked))
        return request.spaces

    def _note_turns(self, copy: _GameCopy, turns: list[Turn]) -> None:
        copy.turns = turns
        if self._reads_state:
            copy.global_state = np.array(copy.env.env.state(), np.float32).ravel()

    def _row_of(self, copy: _GameCopy, agent: str) -> tuple[str, int]:
        """Returns the agent's policy, and its id among that policy's rows."""
        if agent not in self._places:
            raise MismatchError(f"{agent!r} joined the game, but is not in `possible_agents`.")
        policy, count, place = self._places[agent]
        return policy, copy.index * count + place

    def _note_outcomes(self, copy: _GameCopy) -> bool:
        """Gives each reward to its agent's last action. Returns whether the game goes on."""
        goes_on = False
        for turn in copy.turns:
            has_ended = turn.terminated or turn.truncated
            goes_on = goes_on or not has_ended
            if turn.reward:
                copy.returns[turn.agent] += turn.reward
            if held := copy.departed.pop(turn.agent, None):
                outcome = held._replace(reward=held.reward + turn.reward)
            elif turn.agent in copy.awaiting:
                last = self._last_observation(copy, turn) if has_ended else None
                outcome = _Outcome(turn.reward, turn.terminated, turn.truncated, last)
                copy.last_infos += [numbers_in(turn.info)] if has_ended else []
                del copy.awaiting[turn.agent]
            else:  # no action has earned what comes before the first
                continue
            if has_ended:
                copy.departed[turn.agent] = outcome
            else:
                self._add_outcome(copy, turn.agent, outcome)
        return goes_on

    def _add_outcome(self, copy: _GameCopy, agent: str, outcome: _Outcome) -> None:
        policy, row = self._row_of(copy, agent)
        gathered = self._outcomes[policy]
        gathered.entries.append((row, *outcome[:3]))
        if outcome.last_observation:
            gathered.last_observations[row] = outcome.last_observation

    def _last_observation(self, copy: _GameCopy, turn: Turn) -> Arrays | None:
        if turn.observation is None:
            return None
        policy, row = self._row_of(copy, turn.agent)
        found = self._conversions[policy].last_observations(
            [row], [turn.observation], [turn.info.get(MASK_KEY)], turn.terminated
        )
        if found and self._reads_state:
            found[row][GLOBAL_STATE] = copy.global_state
        return found.get(row)

    def _end_episode(self, copy: _GameCopy, is_terminal: bool) -> None:
        """Gives out the outcomes that were held back, and ends other agents with no reward."""
        unrewarded = dict.fromkeys(copy.awaiting, _Outcome(0.0, is_terminal, not is_terminal))
        for agent, outcome in (unrewarded | copy.departed).items():
            self._add_outcome(copy, agent, outcome)
        copy.begin_episode()

    def _rows_of(self, copies: Iterable[_GameCopy]) -> dict[str, Rows]:
        """Returns the agents that must act in these copies, with the outcomes gathered so far."""
        waiting: defaultdict[str, list[tuple[int, _GameCopy, Turn]]] = defaultdict(list)
        for copy in copies:
            for turn in copy.turns:
                if not (turn.terminated or turn.truncated):
                    policy, row = self._row_of(copy, turn.agent)
                    waiting[policy].append((row, copy, turn))
                    copy.awaiting[turn.agent] = None
                    copy.returns.setdefault(turn.agent, 0.0)
        outcomes = {policy: gathered.to_arrays() for policy, gathered in self._outcomes.items()}
        self._outcomes.clear()
        rows = {policy: Rows(NO_IDS, {}, own) for policy, own in outcomes.items()}
        for policy, entries in waiting.items():
            ids, owners, turns = zip(*sorted(entries, key=itemgetter(0)), strict=True)
            observations = self._observe(policy, owners, turns)
            rows[policy] = Rows(np.array(ids), observations, outcomes.get(policy, NO_OUTCOMES))
        return rows

    def _observe(self, policy: str, copies: Sequence[_GameCopy], turns: Sequence[Turn]) -> Arrays:
        self._masked_by_info.update(turn.agent for turn in turns if MASK_KEY in turn.info)
        observations = self._conversions[policy].observations(
            [turn.observation for turn in turns], [turn.info.get(MASK_KEY) for turn in turns]
        )
        if self._reads_state:
            observations[GLOBAL_STATE] = np.stack([copy.global_state for copy in copies])
        return observations
