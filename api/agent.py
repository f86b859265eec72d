"""This public module exports all that your own agent needs. docs/extending.md shows how."""

from ..agents.actor_critic import ActorCritic, Prediction, Predictor, TargetNetwork
from ..agents.agent import Agent, Decision, Policy, UpdateContext, fit
from ..agents.bc.agent import Bc
from ..agents.bc.config import BcConfig
from ..agents.config import BUFFER, DATASET, QUEUE, AgentConfig, Extra, NumberOrSchedule
from ..agents.dqn.agent import Dqn
from ..agents.dqn.config import DqnConfig
from ..agents.dqn.policy import ActionValues, action_values
from ..agents.ppo.agent import Ppo, PpoTargets
from ..agents.ppo.config import PpoConfig
from ..agents.sequences import RecurrentEncoder, SequenceFeatures
from ..agents.spec import RunSpec
from ..agents.targets import compute_targets
from ..agents.trajectories import Steps, Trajectories, Transitions, flatten_steps
from ..nets.feed_forward import Ensemble, FeedForward
from ..nets.layers import make_target, soft_update

__all__ = [
    "BUFFER",
    "DATASET",
    "QUEUE",
    "ActionValues",
    "ActorCritic",
    "Agent",
    "AgentConfig",
    "Bc",
    "BcConfig",
    "Decision",
    "Dqn",
    "DqnConfig",
    "Ensemble",
    "Extra",
    "FeedForward",
    "NumberOrSchedule",
    "Policy",
    "Ppo",
    "PpoConfig",
    "PpoTargets",
    "Prediction",
    "Predictor",
    "RecurrentEncoder",
    "RunSpec",
    "SequenceFeatures",
    "Steps",
    "TargetNetwork",
    "Trajectories",
    "Transitions",
    "UpdateContext",
    "action_values",
    "compute_targets",
    "fit",
    "flatten_steps",
    "make_target",
    "soft_update",
]
