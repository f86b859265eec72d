"""Many pendulums that are stepped in one call, so cheaply that only the trainer's cost shows.

Each follows the equations of Gymnasium's Pendulum-v1, with its torque and speed scaled to ±1. A
mean return above -250 means that they are swung up and held. This file needs no Headrace, since
the peers' environments import it too.
"""

import math

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

EPISODE_STEPS = 200
_GRAVITY, _STEP_SECONDS, _MAX_TORQUE, _MAX_SPEED = 10.0, 0.05, 2.0, 8.0


class Pendulums(VectorEnv):
    """The state is in NumPy arrays or, with a `device`, in tensors on it."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space = Box(-1, 1, (3,))
    single_action_space = Box(-1, 1, (1,))

    def __init__(self, num_envs, device=None):
        self.num_envs = num_envs
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._library, self._placement = np, {}
        if device is not None:
            import torch

            self._library, self._placement = torch, {"device": device}
        self._none, self._all = (self._array(np.full(num_envs, flag)) for flag in (False, True))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        starts = self.np_random.uniform((-math.pi, -1), (math.pi, 1), (self.num_envs, 2))
        self._angles, self._speeds = self._array(starts.T.astype(np.float32, order="C"))
        self._steps_left = EPISODE_STEPS
        return self._observations(), {}

    def step(self, actions):
        torques = _MAX_TORQUE * actions[:, 0].clip(-1, 1)
        from_upright = (self._angles + math.pi) % math.tau - math.pi
        costs = from_upright**2 + 0.1 * self._speeds**2 + 0.001 * torques**2
        accelerations = 1.5 * _GRAVITY * self._library.sin(self._angles) + 3 * torques
        self._speeds = (self._speeds + _STEP_SECONDS * accelerations).clip(-_MAX_SPEED, _MAX_SPEED)
        self._angles = self._angles + _STEP_SECONDS * self._speeds
        self._steps_left -= 1
        if self._steps_left:
            return self._observations(), -costs, self._none, self._none, {}
        info = {"final_obs": self._observations(), "_final_obs": self._all}
        return self.reset()[0], -costs, self._none, self._all, info

    def _observations(self):
        library, angles = self._library, self._angles
        parts = (library.cos(angles), library.sin(angles), self._speeds / _MAX_SPEED)
        return library.stack(parts, 1)

    def _array(self, values):
        return self._library.asarray(values, **self._placement)
