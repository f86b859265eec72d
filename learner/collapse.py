"""Signs that a run has unlearnt, or has stopped learning. This module does not import torch."""

import math
import statistics
from collections import deque
from collections.abc import Collection, Mapping, Sequence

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
