"""Hindsight replay (Andrychowicz et al., 2017) relabels sampled steps with goals that they reached.

It changes a batch's goals, rewards and end flags on the host, so an agent sees ordinary data.
"""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch

from ..agents.fields import LARGEST_SCALE_DISCOUNT, burn_in_name, final_name
from ..agents.spec import RunSpec
from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.spaces import ACHIEVED_GOAL, DESIRED_GOAL
from ..envs.factory import make_envs
from ..envs.goals import GoalFunctions
from ..envs.gymnasium_copies import GymnasiumCopies
from ..envs.names import derive_seed
from ..envs.rows import Arrays
from ..envs.vector import VectorEnvs
from .batches import HostBatch
from .state import RankState


def open_relabeller(state: RankState, stack: contextlib.ExitStack) -> "Relabeller":
    """Returns a rank's relabeller. Call it before the run's first weights are published."""
    job = state.job
    stages = range(len(job.curriculum.later) + 1)
    functions = [open_goal_functions(job.spec_at(stage), stack) for stage in stages]
    seed = derive_seed(job.spec.seed, state.ranks.rank, state.first_update)
    return Relabeller(job.spec, functions, seed)


def open_goal_functions(spec: RunSpec, stack: contextlib.ExitStack) -> GoalFunctions:
    """Builds one copy of the environment, for its `compute_reward`.

    The copy is closed before any actor builds its own, since a robot may allow only one. Only if
    the function then fails does a second copy stay open, until `stack` closes.
    """
    config = spec.env.model_copy(update={"processes": 0})
    threads = torch.get_num_threads()

    def build(closes: bool) -> GoalFunctions:
        envs = make_envs(config, spec.spaces, 1, spec.seed)
        torch.set_num_threads(threads)  # an environment may have changed it
        with contextlib.ExitStack() as now:
            (now if closes else stack).callback(envs.close)
            assert isinstance(envs, GymnasiumCopies | VectorEnvs)
            functions = GoalFunctions(envs.wrapped.env, spec.spaces)
            goals = envs.receive().rows[""].observations[DESIRED_GOAL][:1].repeat(16, 0)
        functions.rewards(goals, goals)
        functions.terminations(goals, goals)
        return functions

    with contextlib.suppress(ConfigError):
        return build(closes=True)
    return build(closes=False)


class Relabeller:
    """A relabeller draws new goals afresh each time that a trajectory is sampled.

    A segment, which is a trajectory's part of one episode, gets one goal for all its steps. That
    keeps n-step returns, frame stacks and recurrent cores right. The goal is one that was achieved
    at or after a random step of the segment, as in the paper's `future` strategy.
    """

    def __init__(self, spec: RunSpec, functions: Sequence[GoalFunctions], seed: int) -> None:
        """Takes the functions of each curriculum stage."""
        assert spec.hindsight
        self._share = spec.hindsight.share
        self._gamma = min(spec.gamma, LARGEST_SCALE_DISCOUNT)
        self._functions = functions
        self._random = np.random.default_rng(seed)
        self._successes = np.zeros(2, np.int64)
        """These count the real steps at their goal after which the episode went on, and ended."""

    def relabel(self, batch: HostBatch, stage: int) -> None:
        """Relabels a share of the batch's segments, in place of the batch's own arrays."""
        fields, functions = batch.fixed, self._functions[stage]
        terminated, truncated = fields["terminated"], fields["truncated"]
        ended = terminated | truncated
        length = ended.shape[1]
        achieved = fields[ACHIEVED_GOAL][:, -length:].copy()
        achieved[fields["has_final"]] = batch.ragged[final_name(ACHIEVED_GOAL)]
        desired = fields[DESIRED_GOAL][:, -length - 1 : -1]
        is_chosen, goals = self._draw_goals(batch, achieved, ended)
        if not is_chosen.any():
            return
        achieved, old_goals, new_goals = achieved[is_chosen], desired[is_chosen], goals[is_chosen]
        rewards = fields["reward"].copy()
        rewards[is_chosen] = functions.rewards(achieved, new_goals)
        were_terminal = terminated[is_chosen]
        terminated = terminated.copy()
        terminated[is_chosen] = self._terminations(
            functions, achieved, old_goals, new_goals, were_terminal
        )
        fields |= {
            "reward": rewards,
            "discounted_return": self._running_returns(fields, rewards, ended | terminated),
            "terminated": terminated,
            # An episode that ended only because it reached its own goal is now cut short.
            "truncated": ended & ~terminated,
        }
        _show_goals(batch, is_chosen, goals)

    def _draw_goals(self, batch: HostBatch, achieved: Array, ended: Array) -> tuple[Array, Array]:
        """Returns which steps are relabelled, (B, T), and each step's new goal, (B, T, ...)."""
        count, length = ended.shape
        rows, times = np.arange(count)[:, None], np.arange(length)
        starts = np.pad(ended[:, :-1], ((0, 0), (1, 0)))
        first = np.maximum.accumulate(starts * times, 1)
        last = np.minimum.accumulate(np.where(ended, times, length - 1)[:, ::-1], 1)[:, ::-1]
        later_goals = batch.fixed["later_goals"]
        later_steps = np.where(ended[rows, last], 0, batch.fixed["later_steps"])
        # Each step reads the random numbers of its segment's first step.
        choice, anchor, ahead, slot = self._random.random((4, count, length))[:, rows, first]
        step = first + (anchor * (last - first + 1)).astype(np.int64)
        step += (ahead * (last - step + 1 + later_steps)).astype(np.int64)
        goals = achieved[rows, np.minimum(step, last)]
        is_later = step > last
        slots = (slot * later_goals.shape[1]).astype(np.int64)
        goals[is_later] = later_goals[rows, slots][is_later]
        return choice < self._share, goals

    def _terminations(
        self,
        functions: GoalFunctions,
        achieved: Array,
        old_goals: Array,
        new_goals: Array,
        were_terminal: Array,
    ) -> Array:
        """Returns which steps end under the new goals. An end that no goal caused remains.

        Without `compute_terminated`, reaching a goal ends an episode if real successes mostly did.
        Until there is one, it does if it pays 0, since an end is then worth as much as staying.
        """
        if (now := functions.terminations(achieved, new_goals)) is not None:
            if were_terminal.any():
                before = functions.terminations(achieved[were_terminal], old_goals[were_terminal])
                assert before is not None
                now[were_terminal] |= ~before
            return now
        best = functions.rewards(achieved, achieved)
        before, now = (functions.rewards(achieved, each) >= best for each in (old_goals, new_goals))
        self._successes += np.bincount(were_terminal[before], minlength=2)
        went_on, ended = self._successes
        goal_ends = ended > went_on if went_on or ended else best == 0
        return np.where(goal_ends, now | (were_terminal & ~before), were_terminal)

    def _running_returns(self, real: Arrays, rewards: Array, ended: Array) -> Array:
        """Returns the field `discounted_return` anew, keeping earlier trajectories' part."""
        sums = rewards.copy()
        sums[:, 0] += real["discounted_return"][:, 0] - real["reward"][:, 0]
        for time in range(1, sums.shape[1]):
            sums[:, time] += self._gamma * sums[:, time - 1] * ~ended[:, time - 1]
        return sums


def _show_goals(batch: HostBatch, is_chosen: Array, goals: Array) -> None:
    """Puts the new goals in every observation that belongs to their segments."""
    fields, length = batch.fixed, is_chosen.shape[1]

    def replaced(frames: Array, index: tuple[slice, Array] | Array) -> Array:
        frames = frames.copy()
        frames[is_chosen[index]] = goals[index][is_chosen[index]]
        return frames

    # Earlier frames go with the first step, and the next observation with the last.
    times = np.arange(length + 1 - fields[DESIRED_GOAL].shape[1], length + 1).clip(0, length - 1)
    fields[DESIRED_GOAL] = replaced(fields[DESIRED_GOAL], np.s_[:, times])
    if (name := burn_in_name(DESIRED_GOAL)) in fields:
        fields[name] = replaced(fields[name], np.s_[:, np.zeros(fields[name].shape[1], np.int64)])
    name = final_name(DESIRED_GOAL)
    batch.ragged[name] = replaced(batch.ragged[name], fields["has_final"])
