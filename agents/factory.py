"""Builds the policy that a run spec names, and the agent that trains it."""

from typing import Any

import torch

from .agent import Agent, Policy
from .algorithm import AlgorithmAgent
from .config import AgentConfig
from .format1 import AlgorithmConfig
from .registry import agent_class
from .spec import RunSpec


def make_policy(spec: RunSpec, device: torch.device) -> Policy:
    return agent_class(spec.agent_type).policy_type(spec).to(device)


def make_agent(spec: RunSpec, config: AgentConfig, device: torch.device) -> Agent[Any, Any]:
    kind = AlgorithmAgent if isinstance(config, AlgorithmConfig) else agent_class(config.type)
    agent: Agent[Any, Any] = kind(make_policy(spec, torch.device("cpu")), config)  # type: ignore[arg-type]
    return agent.to(device)
