"""Small environments whose every transition can be worked out by hand."""

import time

import gymnasium
import numpy as np


class Counting(gymnasium.Env):
    """Observes (episode, step, last action). Even episodes end at step 3, odd ones are cut at 5."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (3,), np.float32)
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self):
        self.episode = -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return np.array([self.episode, 0, 0], np.float32), {}

    def step(self, action):
        self.time += 1
        observation = np.array([self.episode, self.time, action], np.float32)
        terminated = self.episode % 2 == 0 and self.time == 3
        return observation, 10.0 * self.episode + self.time, terminated, self.time == 5, {}


class Noise(gymnasium.Env):
    """Frames that do not compress, so that a queue which grew would show in memory."""

    observation_space = gymnasium.spaces.Box(0, 255, (3, 40, 40), np.uint8)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def __init__(self, trouble=None):
        self.trouble, self.time = trouble, 0

    def _frame(self):
        return self.np_random.integers(0, 256, (3, 40, 40), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._frame(), {}

    def step(self, action):
        assert action in (-1, 0, 1)
        self.time += 1
        reward = 0.0
        if self.time > 200:
            match self.trouble:
                case "raise":
                    raise RuntimeError("the simulator caught fire")
                case "hang":
                    print("hanging now")
                    time.sleep(600)
                case "nan":
                    reward = np.nan
        return self._frame(), reward, self.time % 10 == 0, False, {}


gymnasium.register("Counting-v0", Counting)
gymnasium.register("Noise-v0", Noise)
