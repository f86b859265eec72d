"""Builds the policy that a run spec names, and the agent that trains it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..core.errors import ConfigError
from ..core.imports import import_module, module_of
from ..core.objects import given_object, is_given
from ..core.seeding import seeded
from ..nets.devices import move_to
from .agent import Agent, Policy, agent_class
from .config import AgentConfig
from .spec import RunSpec


def make_policy(spec: RunSpec, device: torch.device) -> Policy:
    """Builds a policy under the run's seed, so that unsaved random tensors agree everywhere."""
    policy_type = _policy_class(spec)
    with seeded(spec.seed), _explaining_out_of_memory():
        return move_to(policy_type(spec), device)


def make_agent(spec: RunSpec, config: AgentConfig, device: torch.device) -> Agent[Any, Any]:
    agent_type = agent_class(config.type)
    policy_type = _policy_class(spec)
    with seeded(spec.seed), _explaining_out_of_memory():
        return move_to(agent_type(policy_type(spec), config), device)


def _policy_class(spec: RunSpec) -> type[Policy]:
    # This comes before seeding, because an import may draw random numbers.
    if is_given(spec.network.type):
        given_object(spec.network.type, "network.type")
    elif module := module_of(spec.network.type):
        import_module(module, "network.type")
    return agent_class(spec.agent_type).policy_type


@contextlib.contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise ConfigError("The network does not fit in memory. Make `network` smaller.") from None
