"""Records steps as trajectories, one for each environment. `agents.fields` lists their fields."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..agents.config import Extra
from ..agents.fields import Figures, final_name, pack_figures, trajectory_fields
from ..agents.spec import RunSpec
from ..core.errors import ConfigError
from ..envs.vector import Array, Arrays, Step
from ..runs.progress import LENGTH

_LARGEST_SCALE_DISCOUNT = 0.99
"""As in the published Procgen baseline. A longer sum would shrink rewards, and the value loss."""


class Unroll:
    """The arrays of one unroll.

    Environment first and time second, so each trajectory is contiguous and compresses well.
    """

    def __init__(self, spec: RunSpec, actor: str, count: int, extras: dict[str, Extra]) -> None:
        self.length = spec.actor.unroll
        self.count = count
        layout = trajectory_fields(spec, extras)
        self.fields = {
            name: np.empty((self.count, field.rows, *field.shape), field.dtype)
            for name, field in layout.items()
            if field.rows
        }
        self.fields["run"][:] = spec.tag
        self.fields["stage"][:] = spec.stage
        self.fields["actor"] = np.tile(np.frombuffer(actor.encode(), np.uint8), (self.count, 1))
        self.ragged: defaultdict[tuple[int, str], list[Array]] = defaultdict(list)
        """The rows of the fields whose length varies, by environment and field."""
        self.figures: defaultdict[int, list[Figures]] = defaultdict(list)
        """Of the episodes that ended, by environment."""
        self._carries_figures = not spec.plan.is_replayed  # there, reports do
        self.unsent: Arrays = {}
        """The policy's extras that only serve to give priorities."""
        self.priorities = np.ones(self.count)
        self.gamma = min(spec.gamma, _LARGEST_SCALE_DISCOUNT)
        """Of the running sum in `discounted_return`."""
        self._decided = {"log_prob", *spec.spaces.actions, *extras}
        self._decided |= {"value"} if spec.sends_values else set()
        self._varying = {name: field for name, field in layout.items() if name not in self.fields}

    def column(self, name: str, like: Array) -> Array:
        if name in self.fields:
            return self.fields[name]
        if name not in self.unsent:
            self.unsent[name] = np.empty((self.count, self.length, *like.shape[1:]), like.dtype)
        return self.unsent[name]

    def link_values(self) -> None:
        """Fills in `next_value`.

        A step bootstraps from the next one's value, unless its episode or the unroll ends.
        """
        columns = self.fields | self.unsent
        following = columns["next_value"]
        goes_on = ~columns["truncated"][:, :-1]
        following[:, :-1][goes_on] = columns["value"][:, 1:][goes_on]
        following[columns["terminated"]] = 0

    def begin(self, envs: Array | slice, observations: Arrays, state: Array | None) -> None:
        """A trajectory starts with all that the policy knows before its first action."""
        for name, stack in observations.items():
            column = self.fields[name]
            for row, frame in enumerate(np.split(stack, column.shape[1] - self.length, -1)):
                column[envs, row] = frame
        if state is not None:
            self.fields["memory"][envs, 0] = state

    def check(self, decided: Arrays, count: int) -> None:
        """`decided` is all that the policy gave for `count` environments."""
        if missing := self._decided - decided.keys():
            raise ConfigError(f"The policy's `act` gave no {min(missing)!r}, which must be sent.")
        for name, values in decided.items():
            if values.shape != (shape := (count, *self.column(name, values).shape[2:])):
                raise ConfigError(
                    f"The policy's `act` gave {name!r} as {values.shape}, not {shape}."
                )

    def trajectory(self, env: int) -> Arrays:
        trajectory = {name: values[env] for name, values in self.fields.items()}
        for name, field in self._varying.items():
            rows = np.array(self.ragged.get((env, name), ()), field.dtype)
            trajectory[name] = rows.reshape(-1, *field.shape)
        if self._carries_figures and env in self.figures:
            packed = pack_figures(self.figures[env])
            trajectory["actor"] = np.concatenate((trajectory["actor"], packed))
        return trajectory

    def trajectories(self) -> Iterator[Arrays]:
        return map(self.trajectory, range(self.count))

    def forget(self, env: int) -> None:
        """Empties the fields whose length varies."""
        self.figures.pop(env, None)
        for name in self._varying:
            self.ragged.pop((env, name), None)

    def returns(self, envs: range) -> Array:
        ended = [value for env in envs for value in self.ragged.get((env, "episode_return"), ())]
        return np.array(ended, np.float32)

    def packed_figures(self, envs: range) -> Array:
        return pack_figures([each for env in envs for each in self.figures.get(env, ())])


class Recorder:
    """Fills two unrolls in turn: a finished one is valid until the next is finished."""

    def __init__(self, spec: RunSpec, actor: str, count: int, extras: dict[str, Extra]) -> None:
        self._unroll = Unroll(spec, actor, count, extras)
        self._spare = Unroll(spec, actor, count, extras)
        self._time = 0
        self._returns, self._discounted = np.zeros((2, count))
        self._lengths = np.zeros(count, np.int64)

    @property
    def is_at_last_step(self) -> bool:
        return self._time == self._unroll.length - 1

    def prepare(self, observations: Arrays, state: Array | None) -> None:
        """Call before each action."""
        if not self._time:
            self._unroll.ragged.clear()
            self._unroll.figures.clear()
            self._unroll.begin(slice(None), observations, state)

    def record(self, decided: Arrays, version: int, step: Step) -> Unroll | None:
        """`decided` is all that the policy gave. Returns the unroll that this step completes."""
        unroll = self._unroll
        fields = unroll.fields
        time = self._time
        unroll.check(decided, unroll.count)
        self._returns += step.points
        self._lengths += 1
        # One bad reward must spoil only its own trajectory.
        self._discounted *= unroll.gamma
        self._discounted += np.where(np.isfinite(step.rewards), step.rewards, 0)
        for name, frame in step.observations.items():
            fields[name][:, time - unroll.length] = frame
        for name, values in decided.items():
            unroll.column(name, values)[:, time] = values
        fields["policy_version"][:, time] = version
        fields["reward"][:, time] = step.rewards
        fields["terminated"][:, time] = step.terminated
        fields["truncated"][:, time] = step.truncated
        fields["discounted_return"][:, time] = self._discounted
        for env, final in step.final_observations.items():
            for name, frame in final.items():
                unroll.ragged[env, final_name(name)].append(frame.copy())
        self._discounted[step.terminated | step.truncated] = 0
        for env in np.flatnonzero(step.is_over).tolist():
            was_cut_off = env in step.failed and step.truncated[env]
            if not was_cut_off and np.isfinite(self._returns[env]):
                unroll.ragged[env, "episode_return"].append(self._returns[env])
                info = {f"info/{name}": value for name, value in step.infos.get(env, {}).items()}
                unroll.figures[env].append({LENGTH: int(self._lengths[env]), **info})
            self._returns[env] = 0
            self._lengths[env] = 0
        self._time = (time + 1) % unroll.length
        if self._time:
            return None
        if "next_value" in decided:
            unroll.link_values()
        self._unroll = self._spare
        self._spare = unroll
        return unroll
