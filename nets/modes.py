"""Runs a module as an actor does."""

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch import nn

from ..core.seeding import seeded
from .tensors import Tensors

_PROBES = 16


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """No gradient, no dropout, and batch norm at its running moments.

    Each submodule gets its own mode back, since a target network is never in training mode.
    """
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, was_training in modes:
            part.training = was_training


@torch.no_grad()
def depends_on_mode(encoder: nn.Module, example: Tensors) -> bool:
    """Whether it gives other features in training than in evaluation, as dropout makes it."""
    before = copy.deepcopy(encoder.state_dict())  # training may move its buffers
    with seeded(0):
        inputs = {name: torch.rand(_PROBES, *values.shape[1:]) for name, values in example.items()}
        with evaluating(encoder):
            expected = encoder(inputs)
        found = encoder(inputs)
    encoder.load_state_dict(before)
    return not torch.allclose(found, expected, atol=1e-5, equal_nan=True)
