"""An actor's part in Ape-X (Horgan et al., 2018): how it explores, and its first priorities."""

import math

import torch

from ..core.limits import MAX_PRIORITY
from ..envs.vector import Step
from ..policy.player import Player
from ..policy.spec import Exploration, QSpec, RunSpec
from ..policy.targets import n_step_targets, priorities_of
from .unroll import Unroll

_GOLDEN = (math.sqrt(5) - 1) / 2


def spread_epsilons(exploration: Exploration, count: int, ticket: int) -> torch.Tensor:
    """Falling. Each actor spans the range, since none can count on the others being there.

    Its ticket shifts its rates into the gaps that earlier actors left.
    """
    places = (torch.arange(count) + (0.5 + ticket * _GOLDEN) % 1) / count
    return torch.pow(exploration.least / exploration.most, places) * exploration.most


class Explorer:
    """Keeps the action values that acting gives anyway, so priorities cost little more."""

    def __init__(self, spec: RunSpec, q: QSpec, player: Player, ticket: int) -> None:
        assert player.epsilons is not None
        player.epsilons.copy_(spread_epsilons(q.exploration, spec.actor.envs, ticket))
        self._player, self._gamma, self._n = player, spec.gamma, q.n_step
        self._taken, self._best, self._ahead = torch.zeros(3, spec.actor.envs, spec.actor.unroll)
        self._time = 0

    def note(self, step: Step, finished: Unroll | None) -> None:
        """Call after each step, before the player observes it."""
        player, time = self._player, self._time
        self._taken[:, time], self._best[:, time] = player.taken_values, player.best_values
        if finished or step.final_observations:
            frames = {name: array.copy() for name, array in step.observations.items()}
            for env, final in step.final_observations.items():
                for name, frame in final.items():
                    frames[name][env] = frame
            self._ahead[:, time] = player.look_ahead(frames)
        self._time = 0 if finished else time + 1
        if finished:
            self._prioritize(finished)

    def _prioritize(self, unroll: Unroll) -> None:
        rewards, terminated, truncated = (
            torch.from_numpy(unroll.fields[name]) for name in ("reward", "terminated", "truncated")
        )
        onward = torch.cat((self._best[:, 1:], self._ahead[:, -1:]), 1)
        following = self._ahead.where(truncated, onward)
        targets = n_step_targets(rewards, following, terminated, truncated, self._gamma, self._n)
        # The learner is the one to name non-finite data, so it must get to draw it.
        priorities = priorities_of(targets - self._taken).nan_to_num(1, 1).double()
        unroll.priorities = priorities.clamp(max=MAX_PRIORITY).numpy()
