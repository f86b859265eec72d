"""PPO's policy loss, as a pure function of tensors."""

import torch
from torch import Tensor


def clipped_policy_loss(
    log_probs: Tensor, anchor_log_probs: Tensor, weights: Tensor, advantages: Tensor, clip: float
) -> Tensor:
    """The loss of each step. Every tensor is (N,).

    The ratio is clipped around the anchor policy. If that is not the policy that acted, `weights`
    are anchor / behaviour: the decoupled objective of Hilton et al. (2022).
    """
    if not log_probs.shape == anchor_log_probs.shape == weights.shape == advantages.shape:
        raise ValueError("log_probs, anchor_log_probs, weights and advantages must have one shape")
    ratios = (log_probs - anchor_log_probs).exp()
    clipped = ratios.clamp(1 - clip, 1 + clip)
    return -weights * torch.minimum(ratios * advantages, clipped * advantages)
