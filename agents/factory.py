"""Builds the policy that a run spec names, and the agent that trains it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..core.errors import ConfigError
from ..core.imports import import_module, module_of
from ..core.seeding import seeded
from ..nets.devices import move_to
from .agent import Agent, Policy, agent_class
from .config import AgentConfig
from .spec import RunSpec


def make_policy(spec: RunSpec, device: torch.device) -> Policy:
    """Built under the run's seed, so that random tensors outside its state agree everywhere."""
    kind = _policy_class(spec)
    with seeded(spec.seed), _allocating():
        return move_to(kind(spec), device)


def make_agent(spec: RunSpec, config: AgentConfig, device: torch.device) -> Agent[Any, Any]:
    kind = agent_class(config.type)
    policy_kind = _policy_class(spec)
    with seeded(spec.seed), _allocating():
        return move_to(kind(policy_kind(spec), config), device)


def _policy_class(spec: RunSpec) -> type[Policy]:
    if module := module_of(spec.network.type):  # now, since importing it may seed or draw
        import_module(module, "network.type")
    return agent_class(spec.agent_type).policy_type


@contextlib.contextmanager
def _allocating() -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise ConfigError("The network does not fit in memory. Make `network` smaller.") from None
