"""Records what a policy does as trajectories. `agents.fields` lists their fields."""

import abc
import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..agents.config import Extra
from ..agents.fields import LARGEST_SCALE_DISCOUNT, final_name, trajectory_fields
from ..agents.inference import Moves, PolicyRunner
from ..agents.spec import RunSpec
from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.protocol import MAX_PRIORITY
from ..envs.arrays import empty_like, is_tensor, like, to_numpy
from ..envs.rows import Arrays, Outcomes, Rows, concatenate, select
from .burn_in import BurnInRecorder


class Trajectory(NamedTuple):
    """Consecutive steps of one row, or a block of `RunSpec.block` such trajectories."""

    policy: str
    row: int
    """In a block, this is the first trajectory's row."""
    fields: Arrays
    priority: float = 1.0
    producer: str = ""
    """The ledger counts it under this name, or by default under the actor's."""


class _Finished(NamedTuple):
    """Full trajectories that are about to be cut into blocks. Each part has an entry for each."""

    rows: list[int]
    columns: Arrays
    priorities: list[float]
    last_observations: list[list[Arrays]]


class Recorder(abc.ABC):
    """Records one policy's rows, each at its own pace."""

    def __init__(
        self,
        spec: RunSpec,
        policy: str,
        runner: PolicyRunner,
        extras: Mapping[str, Extra],
        actor: str,
    ) -> None:
        """Takes the spec of that policy, and the name of the actor, which trajectories carry."""
        self._spec = spec
        self._policy = policy
        self._runner = runner
        self._extras = extras
        self._actor = np.frombuffer(actor.encode(), np.uint8)
        self.steps = 0
        """How many steps it has recorded."""

    @abc.abstractmethod
    def add_moves(self, ids: Array, frames: Arrays, moves: Moves) -> None:
        """Records the rows' newest observations, and what the policy chose for them."""

    @abc.abstractmethod
    def add_outcomes(self, rows: Rows) -> list[Trajectory]:
        """Records what came of those moves, and returns the trajectories that this completes.

        It ignores the outcomes of moves that it was not given, such as an opponent's.
        """


class UnrollRecorder(Recorder):
    """Cuts each row's steps into trajectories of `actor.unroll` steps, across episodes."""

    def __init__(
        self,
        spec: RunSpec,
        policy: str,
        runner: PolicyRunner,
        extras: Mapping[str, Extra],
        actor: str,
    ) -> None:
        super().__init__(spec, policy, runner, extras, actor)
        self._length = spec.actor.unroll
        self._layout = trajectory_fields(spec, extras)
        self._columns: Arrays = {
            name: np.empty((runner.rows, field.rows, *field.shape), field.dtype)
            for name, field in self._layout.items()
            if field.rows
        }
        """Arrays of (row, time, ...). They gain those of the policy's extras that are not sent."""
        self._with_no_episode = {
            name: np.empty((0, *field.shape), field.dtype)
            for name, field in self._layout.items()
            if not field.rows
        } | {"actor": self._actor}
        """The fields whose length varies, as they are for a trajectory in which no episode ends."""
        self._required = {"log_prob", *spec.spaces.actions, *extras} - {"next_value"}
        self._required |= {"value"} if "next_value" in self._layout else set()
        self._cursors = np.zeros(runner.rows, np.int64)
        """The number of complete steps in each row's trajectory."""
        self._are_aligned = True
        """True while all rows have the same cursor, as those of a vector environment do."""
        self._awaits_outcome = np.zeros(runner.rows, np.bool_)
        self._last_observations: defaultdict[int, list[Arrays]] = defaultdict(list)
        self._left_over = _Finished([], {}, [], [])
        """The trajectories that were too few for a block."""
        self._discounted_returns = np.zeros(runner.rows)
        self._has_history = spec.env.frame_stack > 1 or bool(spec.network.state_size)
        self._burn_in = BurnInRecorder(spec, runner.rows) if spec.actor.burn_in else None
        self._gamma = min(spec.gamma, LARGEST_SCALE_DISCOUNT)

    def add_moves(self, ids: Array, frames: Arrays, moves: Moves) -> None:
        rows, times = self._index(ids)
        for name in (name for name, frame in frames.items() if is_tensor(frame)):
            # A simulator's tensors are gathered on its device, and copied once an unroll.
            self._columns[name] = like(self._columns[name], frames[name])
        if self._has_history and not (are_begun := self._cursors[ids] > 0).all():
            self._begin(ids, ~are_begun, moves)
        if self._burn_in:
            self._burn_in.add_moves(ids, self._cursors[ids], moves, self._columns)
        frame_times = times - self._length - 1  # from the end, since earlier frames come first
        for name, frame in frames.items():
            self._columns[name][rows, frame_times] = frame
        chosen = moves.answer.actions | moves.answer.records
        if missing := self._required - chosen.keys():
            raise ConfigError(f"The policy's `act` gave no {min(missing)!r}, which must be sent.")
        for name, values in chosen.items():
            column = self._column(name, values)
            if values.shape != (shape := (len(ids), *column.shape[2:])):
                raise ConfigError(
                    f"The policy's `act` gave {name!r} as {values.shape}, not {shape}."
                )
            column[rows, times] = values
        self._columns["policy_version"][rows, times] = moves.answer.version
        self._awaits_outcome[rows] = True

    def add_outcomes(self, rows: Rows) -> list[Trajectory]:
        outcomes = rows.outcomes
        if len(outcomes.abandoned):
            self._abandon(outcomes.abandoned)
        if not (are_ours := self._awaits_outcome[outcomes.ids]).all():
            outcomes = outcomes.of(are_ours)
        ids = outcomes.ids
        index, times = self._index(ids)
        self._add_rewards(outcomes, index, times)
        if "overridden" in self._layout:
            self._add_overrides(outcomes, index, times)
        if len(ended := outcomes.ended_ids):
            self._end_episodes(outcomes, ended)
        if self._burn_in:
            self._burn_in.forget(np.concatenate((ended, outcomes.abandoned)))
        self._awaits_outcome[index] = False
        self._cursors[index] += 1
        self.steps += len(ids)
        if isinstance(times, int):
            return self._finish(ids, rows) if times + 1 == self._length else []
        self._are_aligned = False
        return self._finish(full, rows) if len(full := ids[times + 1 == self._length]) else []

    def _index(self, ids: Array) -> tuple[Array | slice, Array | int]:
        """Returns where these rows' present step is in a column: as a slice, if it can be."""
        if self._are_aligned and len(ids) == self._runner.rows:
            return slice(None), int(self._cursors[0])
        return ids, self._cursors[ids]

    @property
    def _bootstraps(self) -> bool:
        """Returns whether `next_value` is recorded: to be sent, or to work out priorities."""
        is_wanted = "next_value" in self._layout or self._spec.plan.is_replayed
        return is_wanted and "value" in self._columns

    def _column(self, name: str, like: Array) -> Array:
        if name not in self._columns:
            shape = (self._runner.rows, self._length, *like.shape[1:])
            self._columns[name] = np.zeros(shape, like.dtype)
        return self._columns[name]

    def _begin(self, ids: Array, are_first: Array, moves: Moves) -> None:
        """Starts trajectories with what the policy knew before: earlier frames, and its state."""
        ids = ids[are_first]
        for name, stacks in moves.observations.items():
            column = self._columns[name]
            width = column.shape[-1]
            for time in range(column.shape[1] - self._length - 1):
                column[ids, time] = stacks[are_first][..., time * width : (time + 1) * width]
        if moves.state is not None:
            self._columns["memory"][ids, 0] = moves.state[are_first]

    def _add_rewards(self, outcomes: Outcomes, rows: Array | slice, times: Array | int) -> None:
        # One bad reward must spoil only its own trajectory.
        finite_rewards = np.where(np.isfinite(outcomes.rewards), outcomes.rewards, 0)
        returns = self._discounted_returns[rows] * self._gamma + finite_rewards
        self._discounted_returns[rows] = returns
        self._columns["discounted_return"][rows, times] = returns
        self._columns["reward"][rows, times] = outcomes.rewards
        self._columns["terminated"][rows, times] = outcomes.terminated
        self._columns["truncated"][rows, times] = outcomes.truncated

    def _add_overrides(self, outcomes: Outcomes, rows: Array | slice, times: Array | int) -> None:
        """Marks the steps in which another action was applied. A buffer gets that action."""
        self._columns["overridden"][rows, times] = False
        for row, actions in outcomes.taken.items():
            if self._awaits_outcome[row]:
                self._columns["overridden"][row, self._cursors[row]] = True
                for name, action in actions.items() if self._spec.plan.is_replayed else ():
                    self._columns[name][row, self._cursors[row]] = action

    def _abandon(self, ids: Array) -> None:
        """Takes back moves that will have no outcome, and truncates their episodes a step earlier.

        The observation that such a move answered is the episode's true last one. If the step before
        has left in a full trajectory, that one already bootstraps from it.
        """
        columns = self._columns
        for row in ids[self._awaits_outcome[ids]].tolist():
            self._awaits_outcome[row] = False
            self._discounted_returns[row] = 0
            now = self._cursors[row]
            if not now or columns["terminated"][row, now - 1] or columns["truncated"][row, now - 1]:
                continue
            columns["truncated"][row, now - 1] = True
            parts = self._spec.spaces.observations
            last = {name: columns[name][row, now - self._length - 1].copy() for name in parts}
            self._last_observations[row].append(last)
            if self._bootstraps:
                values = columns["value"]
                self._column("next_value", values[:, 0])[row, now - 1] = values[row, now]

    def _end_episodes(self, outcomes: Outcomes, ended: Array) -> None:
        """Keeps each last observation. Where there is none, the one before stands in."""
        self._discounted_returns[ended] = 0
        parts = self._spec.spaces.observations
        by_row = dict(outcomes.last_observations)
        if missing := [row for row in ended.tolist() if row not in by_row]:
            times = self._cursors[missing] - self._length - 1
            before = {name: to_numpy(self._columns[name][missing, times]) for name in parts}
            by_row |= {row: select(before, index) for index, row in enumerate(missing)}
        for row in ended.tolist():
            self._last_observations[row].append(by_row[row])
        if self._bootstraps and len(truncated := outcomes.ids[outcomes.truncated]):
            lasts = [self._last_observations[row][-1] for row in truncated.tolist()]
            frames = {name: np.stack([last[name] for last in lasts]) for name in parts}
            self._bootstrap(truncated, self._cursors[truncated], frames)

    def _bootstrap(self, ids: Array, times: Array | int, frames: Arrays) -> None:
        values = self._runner.values_of(ids, frames)
        self._column("next_value", values)[ids, times] = values

    def _finish(self, ids: Array, rows: Rows) -> list[Trajectory]:
        self._add_next_observations(ids, rows)
        if len(ids) == self._runner.rows:  # handing the arrays over spares a copy of them all
            columns = self._columns
            self._columns = {name: empty_like(column) for name, column in columns.items()}
        else:
            columns = select(self._columns, ids)
        columns = {name: to_numpy(column) for name, column in columns.items()}
        self._cursors[ids] = 0
        self._are_aligned = not self._cursors.any()
        columns["run"][:] = self._spec.tag
        columns["stage"][:] = self._spec.stage
        if self._bootstraps:
            _fill_next_values(columns)
        priorities = self._priorities(columns).tolist()
        sent = {name: columns[name] for name in self._layout if name in columns}
        lasts = [self._last_observations.pop(row, []) for row in ids.tolist()]
        return self._in_blocks(_Finished(ids.tolist(), sent, priorities, lasts))

    def _in_blocks(self, finished: _Finished) -> list[Trajectory]:
        """Joins trajectories end to end in blocks, and keeps those that do not fill one."""
        size = self._spec.block
        rows, columns, priorities, lasts = finished
        if (earlier := self._left_over).rows:
            rows = earlier.rows + rows
            columns = concatenate((earlier.columns, columns))
            priorities = earlier.priorities + priorities
            lasts = earlier.last_observations + lasts
        count = len(rows) // size
        end = count * size
        rest = {name: column[end:].copy() for name, column in columns.items()}
        self._left_over = _Finished(rows[end:], rest, priorities[end:], lasts[end:])
        blocks = (c[:end].reshape(count, size * c.shape[1], *c.shape[2:]) for c in columns.values())
        return [
            Trajectory(
                self._policy,
                rows[first],
                dict(zip(columns, own, strict=True))
                | self._ragged_fields(lasts[first : first + size]),
                priorities[first],
            )
            for first, own in zip(range(0, end, size), zip(*blocks, strict=True), strict=True)
        ]

    def _add_next_observations(self, ids: Array, rows: Rows) -> None:
        """Gives full trajectories the observation after their last step, and its value."""
        places = np.full(self._runner.rows, -1)
        places[rows.ids] = np.arange(len(rows.ids))
        must_act = places[ids] >= 0
        for name in self._spec.spaces.observations:
            column = self._columns[name]
            # An agent whose episode has ended may not act again soon, and needs no such frame.
            column[ids[~must_act], -1] = column[ids[~must_act], -2]
            if must_act.any():
                column[ids[must_act], -1] = rows.observations[name][places[ids[must_act]]]
        if self._bootstraps:
            self._column("next_value", self._columns["value"][:, 0])
            have_ended = self._columns["terminated"][ids, -1] | self._columns["truncated"][ids, -1]
            if len(going_on := ids[~have_ended]):
                self._bootstrap(going_on, -1, select(rows.observations, places[going_on]))

    def _priorities(self, columns: Arrays) -> Array:
        parts = self._spec.spaces.observations
        records = {name: column for name, column in columns.items() if name not in parts}
        found = self._runner.inference.priorities(records) if self._spec.plan.is_replayed else None
        if found is None:
            return np.ones(len(columns["reward"]))
        # The learner is the one to name non-finite data, so it must get to draw it.
        return np.asarray(np.nan_to_num(found, nan=1, posinf=1).clip(max=MAX_PRIORITY))

    def _ragged_fields(self, last_observations: list[list[Arrays]]) -> Arrays:
        if not (lasts := list(itertools.chain.from_iterable(last_observations))):
            return self._with_no_episode
        parts = (name for name in lasts[0] if final_name(name) in self._layout)
        finals = {final_name(name): np.array([last[name] for last in lasts]) for name in parts}
        return self._with_no_episode | finals


def _fill_next_values(columns: Arrays) -> None:
    """Makes each step bootstrap from the next one's value, unless its episode ends."""
    next_values = columns["next_value"]
    goes_on = ~columns["truncated"][:, :-1]
    next_values[:, :-1][goes_on] = columns["value"][:, 1:][goes_on]
    next_values[columns["terminated"]] = 0


class EpisodeRecorder(Recorder):
    """Makes one trajectory of each whole episode, however long, as a dataset holds it.

    Its observations are single frames, and end with the episode's last. In Atari, an episode is a
    whole game, with the game's own points as rewards.
    """

    def __init__(
        self,
        spec: RunSpec,
        policy: str,
        runner: PolicyRunner,
        extras: Mapping[str, Extra],
        actor: str,
    ) -> None:
        super().__init__(spec, policy, runner, extras, actor)
        self._drafts: dict[int, defaultdict[str, list[Array]]] = {}

    def add_moves(self, ids: Array, frames: Arrays, moves: Moves) -> None:
        for name, values in (frames | moves.answer.actions).items():
            for row, value in zip(ids.tolist(), values.copy(), strict=True):
                self._drafts.setdefault(row, defaultdict(list))[name].append(value)

    def add_outcomes(self, rows: Rows) -> list[Trajectory]:
        outcomes = rows.outcomes
        finished = []
        columns = (
            outcomes.ids.tolist(),
            outcomes.points,
            outcomes.is_game_over,
            outcomes.terminated,
        )
        for row, reward, is_over, is_terminal in zip(*columns, strict=True):
            if row in self._drafts:
                self._drafts[row]["reward"].append(reward)
                self.steps += 1
                if is_over:
                    last = outcomes.last_observations.get(row, {})
                    finished.append(self._finish(row, last, is_terminal))
        return finished

    def cut_short(self, row: int, rows: Rows) -> Trajectory:
        """Returns the episode that a row is in, truncated at its observation among `rows`."""
        return self._finish(row, select(rows.observations, rows.ids.tolist().index(row)), False)

    def _finish(self, row: int, last_observation: Arrays, is_terminal: bool) -> Trajectory:
        draft = self._drafts.pop(row)
        for name in self._spec.spaces.observations:
            draft[name].append(last_observation.get(name, draft[name][-1]))
        fields = {name: np.stack(values) for name, values in draft.items()}
        is_last = np.arange(len(fields["reward"])) == len(fields["reward"]) - 1
        ends = {"terminated": is_last & is_terminal, "truncated": is_last & (not is_terminal)}
        return Trajectory(self._policy, row, fields | ends)


RECORDERS: Mapping[str, type[Recorder]] = {"unrolls": UnrollRecorder, "episodes": EpisodeRecorder}
"""The recorders, by the name that an agent's `DataPlan` gives."""
