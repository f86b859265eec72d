"""The interquartile mean over seeds, with percentile bootstrap intervals (Agarwal et al., 2021)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_RESAMPLES = 50_000
_ENDS = (2.5, 97.5)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def iqm(scores: ArrayLike) -> NDArray[np.float64]:
    """Along the last axis. A quarter, rounded down, is cut from each end."""
    ordered = np.sort(np.asarray(scores, np.float64))
    cut = ordered.shape[-1] // 4
    return np.asarray(ordered[..., cut : ordered.shape[-1] - cut].mean(-1))


def estimate(scores: ArrayLike, resamples: int = _RESAMPLES) -> Estimate:
    resampled = _resample(scores, resamples, np.random.default_rng(0))
    return Estimate(float(iqm(scores)), *np.percentile(resampled, _ENDS).tolist())


def difference(scores: ArrayLike, others: ArrayLike) -> Estimate:
    random = np.random.default_rng(0)
    gaps = _resample(scores, _RESAMPLES, random) - _resample(others, _RESAMPLES, random)
    return Estimate(float(iqm(scores) - iqm(others)), *np.percentile(gaps, _ENDS).tolist())


def _resample(scores: ArrayLike, count: int, random: np.random.Generator) -> NDArray[np.float64]:
    values = np.asarray(scores, np.float64)
    return iqm(random.choice(values, (count, len(values))))
