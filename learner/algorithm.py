"""Public: a new loss for the built-in actor-critic. docs/extending.md has an example."""

from ..agents.actor_critic import Frozen, Prediction
from ..agents.algorithm import Algorithm, Trainer
from ..agents.dqn.policy import ActionValues
from ..agents.trajectories import Steps, Trajectories

__all__ = ["ActionValues", "Algorithm", "Frozen", "Prediction", "Steps", "Trainer", "Trajectories"]
