"""The update of an agent with one optimiser and one loss."""

import torch
from torch import Tensor

from ..nets.tensors import Tensors
from .agent import Loss, UpdateContext
from .config import AgentConfig


def fit(
    context: UpdateContext,
    config: AgentConfig,
    loss: Loss,
    max_kl: float | None = None,
    whole_trajectories: bool = False,
) -> None:
    """A step on each minibatch of each epoch, until the mean of the term `kl` passes `max_kl`."""
    has_gone_too_far: Tensor | bool = False

    def veto(means: Tensors) -> Tensor:
        nonlocal has_gone_too_far
        kl = means.get("kl", torch.zeros_like(means["loss"]))
        has_gone_too_far |= kl > (max_kl or 0)  # in place, which a CUDA graph repeats
        return has_gone_too_far

    for count, steps in enumerate(context.minibatches(whole_trajectories), start=1):
        context.step("main", loss, steps, veto if max_kl else None)
        # Reading it waits for the GPU, so that is done once an epoch.
        if count % config.minibatches == 0 and has_gone_too_far:
            break
