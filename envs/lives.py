"""Atari's `episodic_life` and reward clipping, laid over whole games with raw scores.

ALE's own option restarts the game at each lost life, and so does a reset in EnvPool.
"""

import numpy as np

from .vector import Array, Step


class AtariRules:
    def __init__(self, episodic_life: bool, clips_rewards: bool) -> None:
        self._episodic_life = episodic_life
        self._clips_rewards = clips_rewards
        self._lives: Array | int = 0

    def reset(self) -> None:
        self._lives = 0

    def apply(self, step: Step, lives: Array) -> Step:
        if self._clips_rewards:
            step = step._replace(rewards=np.clip(step.rewards, -1, 1), scores=step.rewards)
        if not self._episodic_life:
            return step
        is_over = step.is_over
        # Some games go on for a few frames after their last life.
        is_lost = (lives < self._lives) & (lives > 0) & ~is_over
        self._lives = np.where(is_over, 0, lives)
        return step._replace(terminated=step.terminated | is_lost, plays_on=is_lost)
