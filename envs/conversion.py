"""From Gymnasium's spaces to the forms that the networks take."""

from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces
from numpy.typing import NDArray

from ..core.errors import ConfigError
from ..core.spaces import Spaces
from .vector import Array

_MOST_CHANNELS = 16


class Conversion:
    def __init__(self, observations: gym_spaces.Space[Any], actions: gym_spaces.Space[Any]) -> None:
        if not isinstance(actions, gym_spaces.Discrete):
            raise ConfigError(
                f"The environment's actions are {type(actions).__name__}, and only Discrete "
                "actions can be trained. Change env.id."
            )
        if not isinstance(observations, gym_spaces.Box):
            raise ConfigError(
                f"The environment's observations are {type(observations).__name__}, and only Box "
                "observations can be trained on. Change env.id."
            )
        shape = observations.shape
        self._is_image = (
            observations.dtype == np.uint8
            and len(shape) == 3
            and min(shape[0], shape[2]) <= _MOST_CHANNELS
        )
        self._channels_first = self._is_image and shape[0] < shape[2]
        if self._channels_first:
            shape = (*shape[1:], shape[0])
        elif not self._is_image:
            shape = (int(np.prod(shape)),)
        self._first_action = int(actions.start)
        self.spaces = Spaces(observation_shape=shape, action_count=int(actions.n))

    def observations(self, batch: Array) -> Array:
        if self._is_image:
            return batch.transpose(0, 2, 3, 1) if self._channels_first else batch
        return batch.reshape(len(batch), -1).astype(np.float32, copy=False)

    def actions(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return indices + self._first_action
