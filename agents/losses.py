"""Losses, advantages and value targets, as pure functions of tensors.

B is the number of trajectories, and T their length. The losses take any shape, written (...), and
return one value for each step, because the learner averages over steps and ranks.
"""

import torch
from torch import Tensor

from ..nets.tensors import check_same_shape, linear_scan


def clipped_policy_loss(
    log_ratios: Tensor, weights: Tensor, advantages: Tensor, clip: float
) -> Tensor:
    """Returns the decoupled PPO loss of Hilton et al. (2022).

        loss = -w * min(r * A, clamp(r, 1 - clip, 1 + clip) * A)

    The ratio is clipped around an anchor (the paper's proximal policy), which need not be the
    behaviour policy that acted. When the two are the same, w = 1 and this is plain PPO.

    Args:
        log_ratios: (...), log r = log pi(a|s) - log pi_anchor(a|s).
        weights: (...), the importance weights w = pi_anchor(a|s) / pi_behaviour(a|s).
        advantages: (...), A.
        clip: how far r may move from 1.
    """
    check_same_shape(log_ratios=log_ratios, weights=weights, advantages=advantages)
    ratios = log_ratios.exp()
    clipped = ratios.clamp(1 - clip, 1 + clip)
    return -weights * torch.minimum(ratios * advantages, clipped * advantages)


def value_loss(values: Tensor, targets: Tensor) -> Tensor:
    """Returns half the squared error.

        loss = (V(s) - target)^2 / 2

    Args:
        values: (...), the predictions V(s).
        targets: (...), which the caller must have detached.
    """
    check_same_shape(values=values, targets=targets)
    return 0.5 * (values - targets).square()


def approximate_kl(log_ratios: Tensor) -> Tensor:
    """Returns an estimate of KL(old || new) for each step, which is never negative.

        kl = r - 1 - log r

    Its mean over actions that the old policy sampled is the exact divergence.

    Args:
        log_ratios: (...), log r = log pi_new(a|s) - log pi_old(a|s).
    """
    return log_ratios.expm1() - log_ratios


def next_values(
    values: Tensor, final_values: Tensor, terminated: Tensor, truncated: Tensor
) -> Tensor:
    """Returns the value from which each step bootstraps, (B, T).

        V'[t] = 0                if terminated[t]
                final_values[t]  else if truncated[t]
                values[t + 1]    otherwise

    Args:
        values: (B, T + 1). The entry after an episode's last step belongs to the next episode, so
            it must not be used.
        final_values: (B, T), the value of an episode's last observation. It is read only at
            truncated steps.
        terminated: (B, T), bool.
        truncated: (B, T), bool.
    """
    return final_values.where(truncated, values[:, 1:]).masked_fill(terminated, 0.0)


def advantages_and_targets(
    rewards: Tensor,
    values: Tensor,
    bootstrap_values: Tensor,
    ended: Tensor,
    weights: Tensor,
    gamma: float,
    lam: float,
) -> tuple[Tensor, Tensor]:
    """Returns the advantages and value targets of V-trace(λ) (Espeholt et al., 2018), each (B, T).

        delta[t]  = r[t] + gamma * V'[t] - V[t]
        A[t]      = delta[t] + gamma * lam * (1 - ended[t]) * w[t + 1] * A[t + 1],  with A[T] = 0
        target[t] = V[t] + w[t] * A[t]

    With w = 1 this is GAE (Schulman et al., 2016). A[t] leaves out its own step's weight, because
    the policy loss applies a ratio for that step.

    Args:
        rewards: (B, T), r.
        values: (B, T), V.
        bootstrap_values: (B, T), the bootstrap values V', as `next_values` returns them.
        ended: (B, T), true where an episode terminated or was truncated.
        weights: (B, T), the truncated importance weights w.
        gamma: the discount.
        lam: the trace decay λ.
    """
    check_same_shape(
        rewards=rewards,
        values=values,
        bootstrap_values=bootstrap_values,
        ended=ended,
        weights=weights,
    )
    deltas = rewards + gamma * bootstrap_values - values
    traces = gamma * lam * (~ended).to(deltas.dtype)
    traces = traces * weights.roll(-1, 1)  # the weight that wraps around meets A[T] = 0
    advantages = linear_scan(traces.flip(1), deltas.flip(1)).flip(1)
    return advantages, values + weights * advantages
