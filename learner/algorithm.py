"""Public: a new loss for the built-in actor-critic. docs/extending.md has an example."""

from ..agents.algorithm import Algorithm, Trainer
from ..agents.dqn.action_values import ActionValues
from ..agents.frozen import Frozen
from ..agents.prediction import Prediction
from ..agents.trajectories import Steps, Trajectories

__all__ = ["ActionValues", "Algorithm", "Frozen", "Prediction", "Steps", "Trainer", "Trajectories"]
