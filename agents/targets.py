"""The targets of off-policy critics: one pass over a whole batch, and n-step returns."""

from collections.abc import Callable

import torch
from torch import Tensor

from .agent import UpdateContext
from .trajectories import Steps, Trajectories


@torch.no_grad()
def compute_targets(
    batch: Trajectories, context: UpdateContext, target: Callable[[Steps], Tensor]
) -> Tensor:
    """Returns the target of each step, (B, T, ...), for a loss to index with its `steps`.

    Target networks barely move within one update, and a few large passes through small networks
    cost far less than a pass for each minibatch.

    Args:
        batch: the batch of this update.
        context: the context of this update.
        target: maps some whole trajectories to their N steps' targets, (N, ...), without gradients.
    """
    parts = []
    for steps in batch.all_steps().chunks(context.chunk_steps):
        context.check_stop()
        parts.append(target(steps))
    return torch.cat(parts).view(*batch.rewards.shape, *parts[0].shape[1:])


def look_ahead(
    batch: Trajectories,
    steps: Steps,
    next_outputs: Tensor,
    bonuses: Tensor,
    gamma: float,
    n: int,
    is_allowed: Tensor | bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the parts of n-step targets: the outputs to bootstrap from, rewards and discounts.

        reward[t]   = sum_{k < n} gamma^k * (r[t+k] + gamma * bonuses[t+k])
        discount[t] = gamma^n, or 0 if the episode terminates

    Fewer steps count where the episode or the trajectory ends first. The results are flat, as the
    arguments are.

    Args:
        batch: the batch of this update.
        steps: N steps, which are whole trajectories.
        next_outputs: (N, size), a critic's outputs for each step's next observation.
        bonuses: (N,), what that observation earns beside its value, such as SAC's entropy.
        gamma: the discount of one step.
        n: the number of steps.
        is_allowed: if this scalar is false, n is 1. As a tensor, it need not be read on the host.
    """
    terminated = batch.terminated[steps]
    goes_on = ~(terminated | batch.truncated[steps]) & is_allowed
    goes_on[:, -1].fill_(False)
    goes_on, terminated = goes_on.flatten(), terminated.flatten()
    own_rewards = batch.rewards[steps].flatten() + gamma * bonuses.masked_fill(terminated, 0)
    rewards, discounts = own_rewards, gamma * ~terminated
    last = torch.arange(len(rewards), device=rewards.device)
    for _ in range(min(n, steps.times.shape[1]) - 1):
        rewards = (own_rewards + gamma * rewards.roll(-1)).where(goes_on, rewards)
        discounts = (gamma * discounts.roll(-1)).where(goes_on, discounts)
        last = last.roll(-1).where(goes_on, last)
    # A terminal observation may be anything, and 0 times NaN is NaN.
    return next_outputs[last].masked_fill_(terminated[last, None], 0), rewards, discounts
