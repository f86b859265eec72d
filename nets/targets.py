"""Target networks: copies that follow a trained network, and take no gradient."""

import copy
from typing import TypeVar

import torch
from torch import nn

Network = TypeVar("Network", bound=nn.Module)


def make_target(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False).eval()


@torch.no_grad()
def soft_update(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Polyak averaging: moves each weight `tau` of the way. Buffers are copied."""
    for ours, theirs in zip(target.parameters(), network.parameters(), strict=True):
        ours.lerp_(theirs, tau)
    for old, new in zip(target.buffers(), network.buffers(), strict=True):
        old.copy_(new)
