"""Summarises the scores of a few seeds, with 95% intervals that hold for so few.

A bootstrap would not do: with three seeds, its 95% interval calls equal settings different in a
fifth of all sweeps. benchmarks/false_winners.py measures these intervals by simulation.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_LEVEL = 0.05
_ANGLES = np.linspace(0, np.pi / 2, 20_001)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def iqm(scores: ArrayLike) -> NDArray[np.float64]:
    """Returns the interquartile mean of the last axis. Each end loses a quarter, rounded down."""
    ordered = np.sort(np.asarray(scores, np.float64))
    cut = ordered.shape[-1] // 4
    return np.asarray(ordered[..., cut : ordered.shape[-1] - cut].mean(-1))


def estimate(scores: Sequence[float]) -> Estimate:
    """Returns the interquartile mean with its interval, after Tukey and McLaughlin (1963)."""
    ordered = np.sort(scores)
    cut = len(ordered) // 4
    kept = len(ordered) - 2 * cut
    value = float(iqm(ordered))
    if kept == 1:
        return Estimate(value, value, value)
    winsorized = ordered.clip(ordered[cut], ordered[-1 - cut])
    error = math.sqrt(winsorized.var(ddof=1) * (len(ordered) - 1) / (kept * (kept - 1)))
    margin = _critical_t(kept - 1, _LEVEL) * error
    return Estimate(value, value - margin, value + margin)


def difference(
    scores: Sequence[float], others: Sequence[float], settings: Sequence[Sequence[float]]
) -> Estimate:
    """Returns the difference of two means, with an interval that holds for all pairs at once.

    `settings` has the scores of every setting that was tried, these two included, since the best
    of many is lucky. Bonferroni's correction allows for that. The interval is the wider of Welch's,
    which allows for unequal variances, and that from the pooled variance, which covers seeds that
    happen to agree in a task where runs either succeed or fail.
    """
    level = _LEVEL / math.comb(len(settings), 2)
    pair = (scores, others)
    squared_errors = [float(np.var(each, ddof=1)) / len(each) for each in pair]
    welch = 0.0
    if total := sum(squared_errors):
        shares = zip(squared_errors, pair, strict=True)
        estimated = 1 / sum((error / total) ** 2 / (len(each) - 1) for error, each in shares)
        # Unless its degrees of freedom are rounded down, it is too narrow for three seeds.
        welch = _critical_t(math.floor(estimated + 1e-9), level) * math.sqrt(total)
    freedom = sum(len(each) - 1 for each in settings)
    variance = sum(float(np.var(each)) * len(each) for each in settings) / freedom
    pooled = _critical_t(freedom, level) * math.sqrt(variance * sum(1 / len(each) for each in pair))
    gap, margin = float(np.mean(scores) - np.mean(others)), max(welch, pooled)
    return Estimate(gap, gap - margin, gap + margin)


@functools.lru_cache
def _critical_t(freedom: int, level: float) -> float:
    """Returns the t that Student's distribution exceeds in magnitude with probability `level`.

    With t = sqrt(freedom) * tan(angle), the angle's density is proportional to a power of its
    cosine. Integrating that spares the base install SciPy.
    """
    density = np.cos(_ANGLES) ** (freedom - 1)
    mass = np.concatenate(([0], np.cumsum(density[1:] + density[:-1])))
    return math.sqrt(freedom) * math.tan(np.interp((1 - level) * mass[-1], mass, _ANGLES))
