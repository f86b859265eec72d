"""Public: all that an agent of your own is written against. docs/extending.md teaches it."""

from ..agents.agent import Agent, Decision, Policy, UpdateContext
from ..agents.config import BUFFER, DATASET, QUEUE, AgentConfig, Extra, NumberOrSchedule
from ..agents.spec import RunSpec
from ..agents.trajectories import Steps, Trajectories, Transitions
from ..nets.feed_forward import FeedForward
from ..nets.layers import make_target, soft_update

__all__ = [
    "BUFFER",
    "DATASET",
    "QUEUE",
    "Agent",
    "AgentConfig",
    "Decision",
    "Extra",
    "FeedForward",
    "NumberOrSchedule",
    "Policy",
    "RunSpec",
    "Steps",
    "Trajectories",
    "Transitions",
    "UpdateContext",
    "make_target",
    "soft_update",
]
