"""Signs that a run is going wrong. This module does not import torch."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Collection, Mapping, Sequence

from ..client.fleet import Fleet
from ..core.errors import format_bytes
from ..core.spaces import Spaces
from .diagnosis import most_contended

KINDS = ("collapse", "no_step", "entropy", "value_loss", "lag", "silent_actors", "memory", "cores")
_COLLAPSED, _LEAST_PEAK = 0.1, 0.3
"""A head whose entropy was never higher is mostly decided by its mask."""
_SPIKE, _REPLAYED_SPIKE = 10, 100
"""A healthy DQN's loss can leap twentyfold."""
_SMALLEST_SPIKE, _SMALLEST_SCALED_SPIKE = 1.0, 5.0
"""The first of a task's rare rewards, once normalised, lifts the loss to about 1.5."""
_ENOUGH_UPDATES = 10
_MEMORY_PERIOD_SECONDS = 30.0
_MEMORY_SAMPLES = 4
_SMALLEST_GROWTH = 30e6
_MOST_NAMED = 3
_CONTENDED_SECONDS = 5.0
"""A part of the run that is starting has no heartbeat yet, and looks like another program."""

Findings = dict[str, str | None]
"""Warnings by kind. None where all is well."""

_LEAST_EPISODES = 20
_FAR = 0.4
"""Of all that the return had gained."""
_STANDARD_ERRORS = 8
"""The best of thousands of means is lucky by about 4 of these, and the worst unlucky."""
_LARGE_KL = 0.1
_UPDATES = 10
_CAUSES = {
    "value_loss": "the value loss spiked. Look for a huge reward, or lower algorithm.learning_rate",
    "kl": "an update moved the policy far. Lower algorithm.learning_rate or algorithm.epochs",
    "lag": "policy lag grew. Run fewer actors, or set replay.max_policy_lag",
    "entropy": "the policy stopped exploring. Raise algorithm.entropy_weight",
}
_USUAL_CAUSE = "too high a learning rate. Lower algorithm.learning_rate, and let it fall to 0"


class LearningHealth:
    def __init__(
        self, spaces: Spaces, is_on_policy: bool = True, normalizes_rewards: bool = False
    ) -> None:
        """Old data and a confident policy are faults only in on-policy training."""
        self._is_on_policy = is_on_policy
        self._normalizes_rewards = normalizes_rewards
        # A Gaussian's entropy falls below zero in a healthy run.
        heads = [name for name, head in spaces.actions.items() if head.kind != "continuous"]
        several = len(spaces.actions) > 1
        self._peaks = {f"entropy/{name}" if several else "entropy": 0.0 for name in heads}
        self._value_losses: deque[float] = deque(maxlen=100)
        self._lags: deque[float] = deque(maxlen=_ENOUGH_UPDATES)
        self._updates = 0
        self._usual_lag = 0.0

    def examine(self, metrics: Mapping[str, float]) -> Findings:
        found = {"value_loss": self._value_loss(metrics.get("value_loss"))}
        if self._is_on_policy:
            found |= {"entropy": self._entropy(metrics), "lag": self._lag(metrics["policy_lag"])}
        return found

    def _entropy(self, metrics: Mapping[str, float]) -> str | None:
        found = None
        for name in self._peaks.keys() & metrics.keys():
            self._peaks[name] = peak = max(self._peaks[name], metrics[name])
            if peak >= _LEAST_PEAK and metrics[name] < _COLLAPSED * peak:
                found = (
                    f"The policy has nearly stopped exploring: {name} fell from {peak:.2g} to "
                    f"{metrics[name]:.2g}. Unless the return is already good, raise "
                    "algorithm.entropy_weight or lower algorithm.learning_rate."
                )
        return found

    def _value_loss(self, loss: float | None) -> str | None:
        if loss is None:
            return None
        earlier = list(self._value_losses)
        self._value_losses.append(loss)
        if len(earlier) < _ENOUGH_UPDATES:
            return None
        spike = _SPIKE if self._is_on_policy else _REPLAYED_SPIKE
        smallest = _SMALLEST_SCALED_SPIKE if self._normalizes_rewards else _SMALLEST_SPIKE
        if loss <= max(smallest, spike * (usual := statistics.median(earlier))):
            return None
        could_normalize = self._is_on_policy and not self._normalizes_rewards
        remedy = "set algorithm.normalize_rewards" if could_normalize else "clip rewards"
        return (
            f"The value loss spiked to {loss:,.4g}, from a usual {usual:,.2g}. Look for a huge "
            f"reward, {remedy}, or lower algorithm.learning_rate."
        )

    def _lag(self, lag: float) -> str | None:
        """Compares the recent lag with that of the updates after the queue first filled."""
        self._lags.append(lag)
        self._updates += 1
        recent = statistics.median(self._lags)
        if self._updates <= 2 * _ENOUGH_UPDATES:
            self._usual_lag = recent
        if recent <= 2 * self._usual_lag + 2:
            return None
        return (
            f"Policy lag grew from {self._usual_lag:.1f} to {recent:.1f} updates. Run fewer "
            "actors, raise algorithm.batch_steps, or set replay.max_policy_lag."
        )


class ProcessHealth:
    def __init__(self) -> None:
        self._floors: dict[str, deque[float]] = {}
        self._next_period = 0.0
        self._contended_since: float | None = None

    def examine(self, fleet: Fleet, now: float, updates: int) -> Findings:
        if updates < _ENOUGH_UPDATES:  # heaps are still growing to their working size
            self._floors = {}
        return {
            "silent_actors": _silent(fleet),
            "memory": self._memory(fleet, now),
            "cores": self._cores(fleet, now),
        }

    def _cores(self, fleet: Fleet, now: float) -> str | None:
        machine = most_contended(fleet.ranks + fleet.actors, fleet)
        if machine is None or not any(actor.values.get("steps") for actor in fleet.actors):
            self._contended_since = None
            return None
        if self._contended_since is None:
            self._contended_since = now
        return machine.describe() if now - self._contended_since >= _CONTENDED_SECONDS else None

    def _memory(self, fleet: Fleet, now: float) -> str | None:
        """Looks for a leak.

        A leak lifts a process's floor in one period after another. A warm-up does not.
        """
        sizes = {
            **{f"actor {a.name}": a.values.get("memory_bytes", 0) for a in fleet.actors},
            **{f"the rank at {r.name}": r.values.get("memory_bytes", 0) for r in fleet.ranks},
            **{f"shard {k}": v.memory_bytes - v.used_bytes for k, v in fleet.shards.items() if v},
        }
        self._floors = {
            name: self._floors.get(name) or deque([size], _MEMORY_SAMPLES + 2)
            for name, size in sizes.items()
        }
        if is_new_period := now >= self._next_period:
            self._next_period = now + _MEMORY_PERIOD_SECONDS
        found = None
        for name, floors in self._floors.items():
            floors.append(sizes[name] if is_new_period else min(floors.pop(), sizes[name]))
            whole = list(floors)[:-1]
            rises = [later - earlier for earlier, later in itertools.pairwise(whole)]
            if len(rises) == _MEMORY_SAMPLES and min(rises) > _SMALLEST_GROWTH / _MEMORY_SAMPLES:
                found = (
                    f"The memory of {name} keeps growing: by {format_bytes(sum(rises))} in two "
                    "minutes. Look for a leak in your own environment, network or algorithm."
                )
        return found


def _silent(fleet: Fleet) -> str | None:
    if not (names := [actor.name for actor in fleet.actors if actor.is_silent]):
        return None
    return (
        f"{len(names)} of {len(fleet.actors)} actors went silent, such as "
        f"{', '.join(names[:_MOST_NAMED])}. They were killed or frozen, or lost their link."
    )


class ReturnWatch:
    """Follows the mean return of one stage."""

    def __init__(self) -> None:
        self._lowest = math.inf
        self._best = -math.inf
        self._best_steps = 0
        self._best_error = 0.0
        self._gain = 0.0
        self._signs: set[str] = set()
        """What went wrong since the best."""
        self._has_fallen = False

    def note(self, mean: float, steps: int, error: float = 0.0) -> None:
        """`error` is the mean's standard error, where that is known."""
        self._lowest = min(self._lowest, mean)
        if mean >= self._best:
            self._best = mean
            self._best_steps = steps
            self._best_error = error
            self._gain = mean - self._lowest
            self._signs.clear()

    def examine(
        self, returns: Sequence[float], steps: int, kl: float, warnings: Collection[str]
    ) -> str | None:
        """`warnings` are the kinds that hold now."""
        if len(returns) < _LEAST_EPISODES:
            return None
        mean = statistics.fmean(returns)
        error = math.sqrt(sum((value - mean) ** 2 for value in returns)) / len(returns)
        self.note(mean, steps, error)
        self._signs |= {*warnings, *["kl"] * (kl > _LARGE_KL)}
        # Where rewards are rare, a low mean also varies little, and a lucky one much.
        far = max(_FAR * self._gain, _STANDARD_ERRORS * max(error, self._best_error))
        # Half the way back ends the warning, so that it does not flicker.
        self._has_fallen = self._best - mean > (far / 2 if self._has_fallen else far) > 0
        if not self._has_fallen:
            return None
        cause = next((text for kind, text in _CAUSES.items() if kind in self._signs), _USUAL_CAUSE)
        return (
            f"The mean return fell from {self._best:,.4g} at step {self._best_steps:,} to "
            f"{mean:,.4g}. A likely cause: {cause}."
        )


class StepWatch:
    """Counts the updates that leave the weights as they were."""

    def __init__(self) -> None:
        self._causes: deque[str] = deque(maxlen=_UPDATES)

    def examine(self, metrics: Mapping[str, float]) -> str | None:
        self._causes.append(_why_no_step(metrics))
        causes = [cause for cause in self._causes if cause]
        if 2 * len(causes) < _UPDATES:
            return None
        return (
            f"{len(causes)} of the last {len(self._causes)} updates took no step: "
            f"{statistics.mode(causes)}."
        )


def _why_no_step(metrics: Mapping[str, float]) -> str:
    if metrics["optimizer_steps"]:
        return "" if metrics["learning_rate"] else "algorithm.learning_rate is 0. Raise it"
    if metrics["skipped_steps"]:
        return "their gradients were not finite. Scale observations and rewards down"
    if "kl" in metrics:
        return "the first minibatch was already past algorithm.max_kl. Raise or remove it"
    return "the agent's update never called for one"
