"""Registers a CartPole whose steps wait, as those of a simulator on another machine do."""

import time

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class WaitingCartPole(CartPoleEnv):
    def step(self, action):
        time.sleep(0.0002)
        return super().step(action)


gymnasium.register("WaitingCartPole-v0", WaitingCartPole, max_episode_steps=500)
