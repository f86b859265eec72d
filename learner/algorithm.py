"""Public: the interface of a learning algorithm. docs/extending.md has an example."""

import abc

from torch import nn

from ..agents.dqn.action_values import ActionValues
from ..agents.prediction import Frozen, Prediction
from ..agents.trajectories import Steps, Trajectories
from .trainer import Trainer

__all__ = ["ActionValues", "Algorithm", "Frozen", "Prediction", "Steps", "Trainer", "Trajectories"]


class Algorithm(nn.Module, abc.ABC):
    """Its own parameters are trained with the network's. They and its buffers are checkpointed."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.trainer = trainer

    @abc.abstractmethod
    def update(self, batch: Trajectories) -> None:
        """Learns from this rank's share of a batch, by calling `trainer.fit`."""
