"""Q-learning's targets and priorities, which actors and learner work out alike."""

import torch
from torch import Tensor

from ...nets.tensors import check_same_shape

_SHARE_OF_LARGEST = 0.9
_LEAST_PRIORITY = 1e-6


def n_step_targets(
    rewards: Tensor, following: Tensor, terminated: Tensor, truncated: Tensor, gamma: float, n: int
) -> Tensor:
    """Sums n rewards and bootstraps, or fewer where the episode or the trajectory ends first.

    Every tensor is (B, T). `following` is the value of what came after each step, which for a
    truncated one is its episode's own last observation.
    """
    check_same_shape(
        rewards=rewards, following=following, terminated=terminated, truncated=truncated
    )
    following = following.masked_fill(terminated, 0)
    ended = terminated | truncated
    targets = rewards + gamma * following
    for _ in range(min(n, rewards.shape[1]) - 1):
        onward = torch.cat((targets[:, 1:], following[:, -1:]), 1)
        targets = rewards + gamma * following.where(ended, onward)
    return targets


def priorities_of(errors: Tensor) -> Tensor:
    """(B, T) to (B,): mostly the largest error, as in R2D2 (Kapturowski et al., 2019)."""
    sizes = errors.detach().abs()
    return sizes.mean(1).lerp(sizes.amax(1), _SHARE_OF_LARGEST) + _LEAST_PRIORITY
