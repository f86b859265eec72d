"""A batch of Procgen games for the peers, stepped as Headrace steps them: natively, in one call."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from reporting import report

FRAME, ACTIONS = Box(0, 255, (64, 64, 3), np.uint8), Discrete(15)


class Games:
    def __init__(self, recipe, count, worker=0):
        from procgen import ProcgenGym3Env  # only processes that play should pay for the import

        game = recipe["env"].removeprefix("procgen:")
        seed = int(np.random.default_rng([recipe["seed"], worker]).integers(2**31))
        self._env = ProcgenGym3Env(count, game, rand_seed=seed, num_threads=0, **recipe["env_args"])
        self._recipe, self._returns = recipe, np.zeros(count)

    def frames(self):
        return self._env.observe()[1]["rgb"]

    def step(self, actions):
        """Frames, rewards and ends. The frame that comes with an end starts the next episode."""
        self._env.act(np.asarray(actions))
        rewards, observations, ended = self._env.observe()
        self._returns += rewards
        if ended.any():
            report(self._recipe, returns=self._returns[ended].tolist())
            self._returns[ended] = 0
        return observations["rgb"], rewards, ended
