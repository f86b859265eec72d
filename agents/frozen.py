"""A target network for the actor-critic."""

from torch import nn

from ..nets.targets import make_target
from .actor_critic import ActorCritic


class Frozen(nn.Module):
    """A copy of the network that is not trained."""

    def __init__(self, original: ActorCritic) -> None:
        super().__init__()
        self.network = make_target(original)
        self._current_weights = original.state_dict  # as a submodule it would be saved twice

    def refresh(self) -> None:
        """Takes the network's current weights."""
        self.network.load_state_dict(self._current_weights())
