"""Keeps the values that acting gives anyway, and adds to each unroll what they tell."""

import torch

from ..agents.dqn.targets import n_step_targets, priorities_of
from ..agents.runner import PolicyRunner
from ..agents.spec import RunSpec
from ..core.limits import MAX_PRIORITY
from ..envs.vector import Step
from .unroll import Unroll


class Appraiser:
    """With action values it gives first priorities, as in Ape-X (Horgan et al., 2018)."""

    def __init__(self, spec: RunSpec, runner: PolicyRunner) -> None:
        self._spec, self._runner, self._time = spec, runner, 0
        self._values, self._taken, self._ahead = torch.zeros(3, spec.actor.envs, spec.actor.unroll)

    def note(self, step: Step, finished: Unroll | None) -> None:
        """Call after each step, before the runner observes it."""
        runner, time = self._runner, self._time
        self._values[:, time] = runner.values
        if self._spec.q:
            self._taken[:, time] = runner.taken_values
        if finished or step.final_observations:
            frames = {name: array.copy() for name, array in step.observations.items()}
            for env, final in step.final_observations.items():
                for name, frame in final.items():
                    frames[name][env] = frame
            self._ahead[:, time] = runner.look_ahead(frames)
        self._time = 0 if finished else time + 1
        if finished:
            self._complete(finished)

    def _complete(self, unroll: Unroll) -> None:
        spec, fields = self._spec, unroll.fields
        rewards, terminated, truncated = (
            torch.from_numpy(fields[name]) for name in ("reward", "terminated", "truncated")
        )
        onward = torch.cat((self._values[:, 1:], self._ahead[:, -1:]), 1)
        following = self._ahead.where(truncated, onward).masked_fill(terminated, 0)
        if spec.sends_values:
            fields["value"][:], fields["next_value"][:] = self._values.numpy(), following.numpy()
        if spec.q:
            ends = terminated, truncated
            targets = n_step_targets(rewards, following, *ends, spec.gamma, spec.q.n_step)
            # The learner is the one to name non-finite data, so it must get to draw it.
            priorities = priorities_of(targets - self._taken).nan_to_num(1, 1).double()
            unroll.priorities = priorities.clamp(max=MAX_PRIORITY).numpy()
