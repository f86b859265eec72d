"""The distribution over discrete actions, without the checks that torch.distributions makes."""

import torch
from torch import Tensor


def sample(logits: Tensor) -> tuple[Tensor, Tensor]:
    """(N, actions) logits to (N,) actions and their (N,) log-probabilities."""
    log_probs = logits.log_softmax(-1)
    actions = torch.multinomial(log_probs.exp(), 1)
    return actions[:, 0], log_probs.gather(1, actions)[:, 0]


def log_prob_and_entropy(logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    log_probs = logits.log_softmax(-1)
    return log_probs.gather(1, actions[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)
