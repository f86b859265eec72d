"""An environment that treats its process as its own, as simulators do."""

import multiprocessing
import os
import random
import signal
import sys
import time

import gymnasium
import numpy as np

random.seed(0)
np.random.seed(0)


class Unruly(gymnasium.Env):
    """It observes what it draws from the process's generators."""

    observation_space = gymnasium.spaces.Box(0, 1, (3,))
    action_space = gymnasium.spaces.Discrete(8)

    def __init__(self, habits=()):
        self.habits, self.helper = habits, None
        self.made_with = np.random.rand()
        if "slow" in habits:
            print("building", flush=True)
            time.sleep(90)
        if "signals" in habits:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: sys.exit(0))
        if "wanders" in habits:
            os.chdir("/")
            np.seterr(all="raise")
        if "forks" in habits:
            fork = multiprocessing.get_context("fork")
            self.helper = fork.Process(target=time.sleep, args=(300,), daemon=True)
            self.helper.start()
            if not (pid := os.fork()):
                sys.exit(0)
            os.waitpid(pid, 0)

    def observe(self):
        return np.float32([self.made_with, np.random.rand(), random.random()])

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        if "seeds torch" in self.habits:
            sys.modules["torch"].manual_seed(0)
        if "chatters" in self.habits:
            print("a step was taken " * 20)
        return self.observe(), 1.0, True, False, {}

    def close(self):
        if self.helper:
            self.helper.terminate()
            self.helper.join()


class NoSeed(Unruly):
    def reset(self):
        return self.observe()


class NoInfo(Unruly):
    def reset(self, *, seed=None, options=None):
        return self.observe()[:2]


class FourValues(Unruly):
    def step(self, action):
        return self.observe(), 1.0, True, {}


class RunningMaximum(gymnasium.ObservationWrapper):
    highest = 1e-9

    def observation(self, observation):
        self.highest = max(self.highest, abs(observation).max())
        return observation / self.highest


class Jitter(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation + np.random.rand()


for kind in (Unruly, NoSeed, NoInfo, FourValues):
    gymnasium.register(f"{kind.__name__}-v0", kind)
