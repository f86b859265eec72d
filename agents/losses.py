"""Losses for each step, as pure functions of tensors."""

import torch
from torch import Tensor

from ..nets.tensors import check_same_shape


def clipped_policy_loss(
    log_ratios: Tensor, weights: Tensor, advantages: Tensor, clip: float
) -> Tensor:
    """The decoupled PPO objective of Hilton et al. (2022). All tensors have one shape.

    `log_ratios` are of the trained policy to the anchor, and `weights` of the anchor to the policy
    that acted. With weights of 1 it is plain PPO.
    """
    check_same_shape(log_ratios=log_ratios, weights=weights, advantages=advantages)
    ratios = log_ratios.exp()
    clipped = ratios.clamp(1 - clip, 1 + clip)
    return -weights * torch.minimum(ratios * advantages, clipped * advantages)


def value_loss(values: Tensor, targets: Tensor) -> Tensor:
    """Half the squared error."""
    check_same_shape(values=values, targets=targets)
    return 0.5 * (values - targets).square()


def approximate_kl(log_ratios: Tensor) -> Tensor:
    """Over actions of the old policy, its mean is KL(old, new). It is never negative."""
    return log_ratios.expm1() - log_ratios
