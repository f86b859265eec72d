"""Tools for networks with batch norm: weights of unit norm, and statistics for a target network."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


@torch.no_grad()
def normalize_weights(network: nn.Module) -> None:
    """Scales each unit's incoming weights to a norm of 1, in all of the network's dense layers.

    A normalised layer ignores the size of its weights, so their growth would only lower the
    effective learning rate (Lyle et al., 2024). Call this every few optimiser steps.
    """
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            nn.functional.normalize(layer.weight, out=layer.weight)


@contextlib.contextmanager
def measuring_statistics(network: nn.Module) -> Iterator[None]:
    """Makes a forward pass in the block replace the running statistics of the batch norms.

    A target network needs this, because an average of weights does not have the average of their
    statistics, and bootstrapping would multiply the error. The block has no gradients.
    """
    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm1d)]
    before = [(norm.training, norm.momentum) for norm in norms]
    for norm in norms:
        norm.training, norm.momentum = True, 1.0
    try:
        with torch.no_grad():
            yield
    finally:
        for norm, settings in zip(norms, before, strict=True):
            norm.training, norm.momentum = settings


@contextlib.contextmanager
def using_running_statistics(network: nn.Module) -> Iterator[None]:
    """Makes the batch norms use their running statistics in a block, and leave them unchanged.

    An actor's gradient through a critic needs this: batch statistics would hide whatever all of
    the actions gain together.
    """
    norms = [m for m in network.modules() if isinstance(m, nn.BatchNorm1d) and m.training]
    for norm in norms:
        norm.training = False
    try:
        yield
    finally:
        for norm in norms:
            norm.training = True
