"""Carries an earlier run's policy into a new run, with its actions in the environment's units."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.codec import Array
from ..core.spaces import Layout, Spaces
from ..envs.layout import ActionRange, leaves
from ..nets.config import NetworkConfig
from ..nets.tensors import Tensors
from .actor_critic import ActorCritic
from .agent import Policy, agent_class
from .config import BaseConfig
from .spec import RunSpec

MIN_CLONE_STD = 0.15
"""A clone of a precise controller must explore this much, or noise would swamp its gradient."""


class Base(nn.Module):
    """A base is an earlier run's policy, which stays frozen inside a policy that corrects it.

    It has its own observation statistics, so it acts as it always did.
    """

    scale: Tensor
    shift: Tensor
    limit: Tensor

    def __init__(self, spec: RunSpec, config: BaseConfig) -> None:
        super().__init__()
        self.config = config
        layout = Layout.model_validate(config.actions)
        network = NetworkConfig.model_validate(config.network)
        spaces = spec.spaces.model_copy(update={"action_layout": layout})
        own = {"spaces": spaces, "agent": config.algorithm, "network": network}
        earlier = spec.model_copy(update=own)
        self.policy = agent_class(earlier.agent_type).policy_type(earlier).requires_grad_(False)
        self.eval()
        scales, shifts = zip(*action_maps(spaces, spec.spaces).values(), strict=True)
        ranges = _ranges(layout).values()
        limits = [np.where(np.isfinite(each.high - each.low), 1, np.inf) for each in ranges]
        for name, parts in (("scale", scales), ("shift", shifts), ("limit", limits)):
            self.register_buffer(name, torch.tensor(np.concatenate(parts)).float(), False)

    def train(self, mode: bool = True) -> "Base":
        return super().train(False)

    def forward(self, observations: Tensors) -> Tensor:
        """Returns the greedy actions of all heads, (N, size), scaled to this run's bounds."""
        actions = torch.cat(list(self.policy.act(observations, None, True).actions.values()), 1)
        return actions.clamp(-self.limit, self.limit) * self.scale + self.shift


def _ranges(layout: Layout | None) -> dict[str, ActionRange]:
    found = leaves(layout, "action") if layout else ()
    return {name: ActionRange.of(leaf) for name, _, leaf in found if leaf.type == "Box"}


def action_maps(old: Spaces, new: Spaces) -> dict[str, tuple[Array, Array]]:
    """Returns a scale and a shift for each continuous head.

    `scale * action + shift` means in the new spaces what `action` meant in the old ones.
    """
    maps = {}
    old_ranges = _ranges(old.action_layout)
    for name, now in _ranges(new.action_layout).items():
        then = old_ranges.get(name, now)
        unit = np.where(now.scale, now.scale, 1)
        scale = np.where(then.scale == now.scale, 1, then.scale / unit)
        maps[name] = (scale, (then.origin - now.origin) / unit)
    return maps


@torch.no_grad()
def take_over(policy: Policy, weights: dict[str, Any], earlier: RunSpec) -> None:
    """Makes a new policy act as the one of an earlier run did, whose weights these are."""
    base = getattr(policy, "base", None)
    if isinstance(base, Base) and earlier.agent.get("base") != base.config.model_dump(mode="json"):
        base.policy.load_state_dict(weights)
        return
    policy.load_state_dict(weights)
    if not isinstance(policy, ActorCritic):
        return
    maps = action_maps(earlier.spaces, policy.spaces)
    sizes = [head.size for head in policy.spaces.actions.values()]
    head = policy.action_head
    weights_and_biases = (each.split_with_sizes(sizes) for each in (head.weight, head.bias))
    rows = zip(policy.spaces.actions, *weights_and_biases, strict=True)
    continuous = [(maps[name], weight, bias) for name, weight, bias in rows if name in maps]
    for (each_map, weight, bias), log_std in zip(continuous, policy.log_deviations, strict=True):
        scale, shift = (weight.new_tensor(values) for values in each_map)
        weight *= scale[:, None]
        bias.mul_(scale).add_(shift)
        log_std += scale.where(scale > 0, 1e-3).log()


@torch.no_grad()
def ensure_exploration(policy: Policy, earlier: RunSpec) -> None:
    """Raises an actor-critic's standard deviations to the least that RL should start with."""
    least = policy.inputs.config.initial_deviation or (MIN_CLONE_STD if earlier.dataset else 0)
    if least and isinstance(policy, ActorCritic):
        for log_std in policy.log_deviations:
            log_std.clamp_(min=math.log(least))
