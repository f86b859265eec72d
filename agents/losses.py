"""Losses, advantages and value targets, as pure functions of tensors."""

import torch
from torch import Tensor

from ..nets.tensors import check_same_shape, linear_scan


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


def next_values(
    values: Tensor, final_values: Tensor, terminated: Tensor, truncated: Tensor
) -> Tensor:
    """The value from which each step bootstraps, (B, T).

    values: (B, T + 1). After an episode's end it holds the next episode's start, which must not
    be used. final_values: (B, T), read only at truncated steps.
    """
    return final_values.where(truncated, values[:, 1:]).masked_fill(terminated, 0.0)


def advantages_and_targets(
    rewards: Tensor,
    values: Tensor,
    following: Tensor,
    ended: Tensor,
    weights: Tensor,
    gamma: float,
    lam: float,
) -> tuple[Tensor, Tensor]:
    """V-trace(λ) (Espeholt et al., 2018). With weights of 1 it is GAE (Schulman et al., 2016).

    Every tensor is (B, T). `weights` are the truncated importance weights. An advantage leaves
    out its own step's weight, since the policy loss has a ratio for that.
    """
    check_same_shape(
        rewards=rewards, values=values, following=following, ended=ended, weights=weights
    )
    deltas = rewards + gamma * following - values
    carried = gamma * lam * (~ended).to(deltas.dtype)
    carried = carried * weights.roll(-1, 1)  # what wraps around is multiplied by nothing
    advantages = linear_scan(carried.flip(1), deltas.flip(1)).flip(1)
    return advantages, values + weights * advantages
