"""Records steps as trajectories, one for each environment. `policy.fields` lists their fields."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..agents.fields import final_name, trajectory_fields
from ..agents.runner import PolicyRunner
from ..agents.spec import RunSpec
from ..envs.vector import Array, Arrays, Step

_LARGEST_SCALE_DISCOUNT = 0.99
"""As in the published Procgen baseline. A longer sum would shrink rewards, and the value loss."""


class Unroll:
    """Environment first and time second, so each trajectory is contiguous and compresses well."""

    def __init__(self, spec: RunSpec, actor: str) -> None:
        self.length, self._count = spec.actor.unroll, spec.actor.envs
        layout = trajectory_fields(spec)
        self.fields = {
            name: np.empty((self._count, field.rows, *field.shape), field.dtype)
            for name, field in layout.items()
            if field.rows
        }
        self.fields["run"][:], self.fields["stage"][:] = spec.tag, spec.stage
        self.fields["actor"] = np.tile(np.frombuffer(actor.encode(), np.uint8), (self._count, 1))
        self.extras: defaultdict[tuple[int, str], list[Array]] = defaultdict(list)
        """The rows of the fields whose length varies, by environment and field."""
        self.priorities = np.ones(self._count)
        self._varying = {name: field for name, field in layout.items() if name not in self.fields}

    def trajectories(self) -> Iterator[Arrays]:
        for env in range(self._count):
            trajectory = {name: values[env] for name, values in self.fields.items()}
            for name, field in self._varying.items():
                rows = np.array(self.extras.get((env, name), ()), field.dtype)
                trajectory[name] = rows.reshape(-1, *field.shape)
            yield trajectory

    def returns(self, envs: range) -> Array:
        ended = [value for env in envs for value in self.extras.get((env, "episode_return"), ())]
        return np.array(ended, np.float32)


class Recorder:
    """Fills two unrolls in turn: a finished one is valid until the next is finished."""

    def __init__(self, spec: RunSpec, actor: str) -> None:
        self._unroll, self._spare = Unroll(spec, actor), Unroll(spec, actor)
        self._parts, self._time = spec.spaces.observations, 0
        self._gamma = min(spec.gamma, _LARGEST_SCALE_DISCOUNT)
        self._returns, self._discounted = np.zeros((2, spec.actor.envs))

    def prepare(self, runner: PolicyRunner) -> None:
        """Call before each action. A trajectory starts with all that the runner then knows."""
        if self._time:
            return
        fields = self._unroll.fields
        self._unroll.extras.clear()
        for name, stack in runner.observations.items():
            frames = np.split(stack, stack.shape[-1] // self._parts[name].shape[-1], -1)
            for row, frame in enumerate(frames):
                fields[name][:, row] = frame
        if runner.state is not None:
            fields["memory"][:, 0] = runner.state.cpu().numpy()

    def record(self, actions: Arrays, log_probs: Array, version: int, step: Step) -> Unroll | None:
        """Returns the unroll that this step completes, if it does."""
        unroll, time, fields = self._unroll, self._time, self._unroll.fields
        self._returns += step.rewards
        # One bad reward must spoil only its own trajectory.
        self._discounted *= self._gamma
        self._discounted += np.where(np.isfinite(step.rewards), step.rewards, 0)
        for name, frame in step.observations.items():
            fields[name][:, time - unroll.length] = frame
        for name, chosen in actions.items():
            fields[name][:, time] = chosen
        fields["log_prob"][:, time] = log_probs
        fields["policy_version"][:, time] = version
        fields["reward"][:, time] = step.rewards
        fields["terminated"][:, time] = step.terminated
        fields["truncated"][:, time] = step.truncated
        fields["discounted_return"][:, time] = self._discounted
        for env, final in step.final_observations.items():
            for name, frame in final.items():
                unroll.extras[env, final_name(name)].append(frame.copy())
        for env in np.flatnonzero(step.terminated | step.truncated).tolist():
            was_cut_off = env in step.failed and step.truncated[env]
            if not was_cut_off and np.isfinite(self._returns[env]):
                unroll.extras[env, "episode_return"].append(self._returns[env])
            self._returns[env] = self._discounted[env] = 0
        self._time = (time + 1) % unroll.length
        if self._time:
            return None
        self._unroll, self._spare = self._spare, unroll
        return unroll
