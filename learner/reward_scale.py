"""Reward normalisation, as in the published Procgen baseline."""

from dataclasses import dataclass

import numpy as np

from ..core.codec import Array

_CLIP = 10.0


@dataclass
class RewardScale:
    """The running moments of the discounted return."""

    count: float = 1e-4
    mean: float = 0.0
    variance: float = 1.0

    def observe(self, discounted_returns: Array) -> None:
        new = discounted_returns.astype(np.float64)
        if not np.isfinite(new).all():  # the update will fail, and the checkpoint must stay usable
            return
        total, shift = self.count + new.size, float(new.mean()) - self.mean
        squares = self.variance * self.count + float(new.var()) * new.size
        self.variance = (squares + shift**2 * self.count * new.size / total) / total
        self.mean += shift * new.size / total
        self.count = total

    def apply(self, rewards: Array) -> Array:
        scaled: Array = np.clip(rewards / (self.variance + 1e-8) ** 0.5, -_CLIP, _CLIP)
        return scaled.astype(np.float32)
