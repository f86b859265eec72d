"""Detects the signs that a run is going wrong, and words a warning for each.

`LearningHealth` and `StepWatch` look at each update's metrics, `ReturnWatch` at the returns, and
`ProcessHealth` at the heartbeats. This module does not import torch.
"""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ..client.fleet import Fleet
from ..core.errors import format_bytes
from ..core.spaces import Spaces
from .diagnosis import most_contended

KINDS = (
    *("collapse", "no_step", "entropy", "value_loss", "lag", "silent_actors", "memory", "cores"),
    *("buffer", "evaluation_failed"),
)

Findings = dict[str, str | None]
"""Maps each kind of warning to its message, or to None if all is well."""

_WARM_UP_UPDATES = 10
_ENTROPY_COLLAPSE_RATIO = 0.1
_MIN_PEAK_ENTROPY = 0.3
"""A head whose entropy never reached this is mostly decided by its mask, and is not checked."""
_ON_POLICY_SPIKE_RATIO = 10
_OFF_POLICY_SPIKE_RATIO = 100
"""The off-policy ratio is higher, because a healthy DQN's loss can jump twentyfold."""
_MIN_SPIKE = 1.0
_MIN_NORMALIZED_SPIKE = 5.0
"""With normalised rewards, the first reward of a sparse task lifts the loss to about 1.5."""

_STEP_WINDOW_UPDATES = 10

_MIN_EPISODES = 20
_COLLAPSE_SHARE_OF_GAIN = 0.6
"""The return has collapsed if it loses this share of what it had gained, and more than noise.

Sound runs of PPO on Hopper lose nearly half, and win it back.
"""
_NOISE_STANDARD_ERRORS = 8
"""By chance, the best of thousands of means is about 4 standard errors high, the worst 4 low."""
_GAIN_STANDARD_ERRORS = 4
_LARGE_KL = 0.1
_CAUSES = {
    "value_loss": "the value loss spiked. Look for a huge reward, or lower algorithm.learning_rate",
    "kl": "an update moved the policy far. Lower algorithm.learning_rate or algorithm.epochs",
    "lag": "policy lag grew. Run fewer actors, or set replay.max_policy_lag",
    "entropy": "the policy stopped exploring. Raise algorithm.entropy_weight",
}
_USUAL_CAUSE = "too high a learning rate. Lower algorithm.learning_rate, and let it fall to 0"

_MEMORY_PERIOD_SECONDS = 30.0
_LEAK_PERIODS = 4
_MIN_LEAK_BYTES = 30e6
_MAX_NAMED_ACTORS = 3
_CONTENDED_SECONDS = 5.0
"""Contention must last this long. A starting process looks foreign until its first heartbeat."""


class LearningHealth:
    """Warns of a spike in the value loss, a collapse of entropy, and growing policy lag.

    The last two apply only on-policy, since off-policy agents expect old data and a greedy policy.
    """

    def __init__(
        self, spaces: Spaces, is_on_policy: bool = True, normalizes_rewards: bool = False
    ) -> None:
        self._is_on_policy = is_on_policy
        self._normalizes_rewards = normalizes_rewards
        # Continuous heads are not checked: a Gaussian's entropy falls below zero in a healthy run.
        heads = [name for name, head in spaces.actions.items() if head.kind != "continuous"]
        several = len(spaces.actions) > 1
        self._peak_entropies = {f"entropy/{name}" if several else "entropy": 0.0 for name in heads}
        self._value_losses: deque[float] = deque(maxlen=100)
        self._lags: deque[float] = deque(maxlen=_WARM_UP_UPDATES)
        self._updates = 0
        self._usual_lag = 0.0

    def examine(self, metrics: Mapping[str, float], has_learnt: bool = False) -> Findings:
        """Checks one update. A policy that `has_learnt` its task may be sure of its actions."""
        found = {"value_loss": self._value_loss(metrics)}
        if self._is_on_policy:
            entropy = self._entropy(metrics)
            found["entropy"] = None if has_learnt else entropy
            found["lag"] = self._lag(metrics["policy_lag"])
        return found

    def _entropy(self, metrics: Mapping[str, float]) -> str | None:
        found = None
        for name in self._peak_entropies.keys() & metrics.keys():
            self._peak_entropies[name] = peak = max(self._peak_entropies[name], metrics[name])
            if peak >= _MIN_PEAK_ENTROPY and metrics[name] < _ENTROPY_COLLAPSE_RATIO * peak:
                found = (
                    f"The policy has nearly stopped exploring: {name} fell from {peak:.2g} to "
                    f"{metrics[name]:.2g}. Unless the return is already good, raise "
                    "algorithm.entropy_weight or lower algorithm.learning_rate."
                )
        return found

    def _value_loss(self, metrics: Mapping[str, float]) -> str | None:
        if (loss := metrics.get("value_loss")) is None:
            return None
        earlier = list(self._value_losses)
        self._value_losses.append(loss)
        if len(earlier) < _WARM_UP_UPDATES:
            return None
        spike = _ON_POLICY_SPIKE_RATIO if self._is_on_policy else _OFF_POLICY_SPIKE_RATIO
        smallest = _MIN_NORMALIZED_SPIKE if self._normalizes_rewards else _MIN_SPIKE
        # An end of an episode that comes as a surprise is an error as large as the value itself.
        smallest = max(smallest, metrics.get("action_value", 0) ** 2)
        if loss <= max(smallest, spike * (usual := statistics.median(earlier))):
            return None
        could_normalize = self._is_on_policy and not self._normalizes_rewards
        remedy = "set algorithm.normalize_rewards" if could_normalize else "clip rewards"
        return (
            f"The value loss spiked to {loss:,.4g}, from a usual {usual:,.2g}. Look for a huge "
            f"reward, {remedy}, or lower algorithm.learning_rate."
        )

    def _lag(self, lag: float) -> str | None:
        """Compares the recent lag with the lag just after the queue first filled."""
        self._lags.append(lag)
        self._updates += 1
        recent = statistics.median(self._lags)
        if self._updates <= 2 * _WARM_UP_UPDATES:
            self._usual_lag = recent
        if recent <= 2 * self._usual_lag + 2:
            return None
        return (
            f"Policy lag grew from {self._usual_lag:.1f} to {recent:.1f} updates. Run fewer "
            "actors, raise algorithm.batch_steps, or set replay.max_policy_lag."
        )


class StepWatch:
    """Warns when at least half of the recent updates left the weights unchanged."""

    def __init__(self) -> None:
        self._causes: deque[str] = deque(maxlen=_STEP_WINDOW_UPDATES)

    def examine(self, metrics: Mapping[str, float]) -> str | None:
        self._causes.append(_why_no_step(metrics))
        causes = [cause for cause in self._causes if cause]
        if 2 * len(causes) < _STEP_WINDOW_UPDATES:
            return None
        return (
            f"{len(causes)} of the last {len(self._causes)} updates took no step: "
            f"{statistics.mode(causes)}."
        )


def _why_no_step(metrics: Mapping[str, float]) -> str:
    """Returns why an update did not change the weights, or "" if it did."""
    if metrics["optimizer_steps"]:
        return "" if metrics["learning_rate"] else "algorithm.learning_rate is 0. Raise it"
    if metrics["skipped_steps"]:
        return "their gradients were not finite. Scale observations and rewards down"
    if "kl" in metrics:
        return "the first minibatch was already past algorithm.max_kl. Raise or remove it"
    return "the agent's update never called for one"


class ReturnWatch:
    """Warns when the mean return falls far below its best. One watch covers one stage.

    An untrained policy has nothing to lose until its return has clearly risen. Before that, an
    early greedy policy often does worse than random actions did.
    """

    def __init__(self, starts_trained: bool) -> None:
        self._has_skill_to_lose = starts_trained
        self.has_learnt = False
        """This is true while the mean return is clearly above its first, and has not collapsed."""
        self._first: tuple[float, float] | None = None
        """These are the first mean return and its standard error."""
        self._error = 0.0
        """This is the standard error of the latest mean return."""
        self._lowest = math.inf
        self._best = -math.inf
        self._best_steps = 0
        self._best_error = 0.0
        self._gain = 0.0
        self._symptoms: set[str] = set()
        """The kinds of trouble seen since the best return, which suggest the cause of a fall."""
        self._has_fallen = False

    def note(self, steps: int, mean: float, std: float, episodes: int) -> None:
        """Records the mean and the standard deviation of the returns of some episodes."""
        self._error = error = std / math.sqrt(episodes)
        self._first = first, first_error = self._first or (mean, error)
        self.has_learnt = mean - first > _GAIN_STANDARD_ERRORS * math.hypot(error, first_error)
        self._has_skill_to_lose |= self.has_learnt
        self._lowest = min(self._lowest, mean)
        if mean >= self._best:
            self._best = mean
            self._best_steps = steps
            self._best_error = error
            self._gain = mean - self._lowest
            self._symptoms.clear()

    def examine(
        self, returns: Sequence[float], steps: int, kl: float, warnings: Collection[str]
    ) -> str | None:
        """Returns a warning if the return has collapsed. `warnings` are the kinds now active."""
        if len(returns) < _MIN_EPISODES:
            return None
        mean = statistics.fmean(returns)
        self.note(steps, mean, float(np.std(returns)), len(returns))
        if not self._has_skill_to_lose:
            return None
        self._symptoms.update(warnings)
        if kl > _LARGE_KL:
            self._symptoms.add("kl")
        # With sparse rewards, a low mean has a small standard error and a lucky mean a large one.
        noise = _NOISE_STANDARD_ERRORS * max(self._error, self._best_error)
        threshold = max(_COLLAPSE_SHARE_OF_GAIN * self._gain, noise)
        # The warning ends only at half the threshold, so that it does not flicker.
        self._has_fallen = (
            self._best - mean > (threshold / 2 if self._has_fallen else threshold) > 0
        )
        if not self._has_fallen:
            return None
        self.has_learnt = False
        causes = (text for kind, text in _CAUSES.items() if kind in self._symptoms)
        cause = next(causes, _USUAL_CAUSE)
        return (
            f"The mean return fell from {self._best:,.4g} at step {self._best_steps:,} to "
            f"{mean:,.4g}. A likely cause: {cause}."
        )


class ProcessHealth:
    """Warns of silent actors, memory leaks, and cores that other programs take."""

    def __init__(self) -> None:
        self._minimums: dict[str, deque[float]] = {}
        self._next_period = 0.0
        self._contended_since: float | None = None

    def examine(self, fleet: Fleet, now: float, updates: int) -> Findings:
        if updates < _WARM_UP_UPDATES:  # heaps are still growing to their working size
            self._minimums = {}
        return {
            "silent_actors": _silent_actors(fleet),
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
        """Returns a warning if a process seems to leak memory.

        A leak raises a process's minimum size in one period after another. A warm-up does not.
        """
        sizes = {
            **{f"actor {a.name}": a.values.get("memory_bytes", 0) for a in fleet.actors},
            **{f"the rank at {r.name}": r.values.get("memory_bytes", 0) for r in fleet.ranks},
            **{f"shard {k}": v.memory_bytes - v.used_bytes for k, v in fleet.shards.items() if v},
        }
        self._minimums = {
            name: self._minimums.get(name) or deque([size], _LEAK_PERIODS + 2)
            for name, size in sizes.items()
        }
        if is_new_period := now >= self._next_period:
            self._next_period = now + _MEMORY_PERIOD_SECONDS
        found = None
        for name, minimums in self._minimums.items():
            minimums.append(sizes[name] if is_new_period else min(minimums.pop(), sizes[name]))
            completed = list(minimums)[:-1]
            rises = [later - earlier for earlier, later in itertools.pairwise(completed)]
            if len(rises) == _LEAK_PERIODS and min(rises) > _MIN_LEAK_BYTES / _LEAK_PERIODS:
                found = (
                    f"The memory of {name} keeps growing: by {format_bytes(sum(rises))} in two "
                    "minutes. Look for a leak in your own environment, network or algorithm."
                )
        return found


def _silent_actors(fleet: Fleet) -> str | None:
    if not (names := [actor.name for actor in fleet.actors if actor.is_silent]):
        return None
    return (
        f"{len(names)} of {len(fleet.actors)} actors went silent, such as "
        f"{', '.join(names[:_MAX_NAMED_ACTORS])}. They were killed or frozen, or lost their link."
    )
