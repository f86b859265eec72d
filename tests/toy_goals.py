"""Small environments with goals."""

import gymnasium
import numpy as np
from gymnasium import spaces


def goal_space(space):
    return spaces.Dict(observation=space, achieved_goal=space, desired_goal=space)


class Clock(gymnasium.Env):
    """Achieves (a number of its episode's own, the time), and wants its own episode's time 7.

    With `ends`, it ends there, unless it crashes at 5 first.
    """

    observation_space = goal_space(spaces.Box(-np.inf, np.inf, (2,), np.float64))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=21, ends=False):
        self.length, self.ends = length, ends

    def observe(self):
        now = np.array([self.episode, self.time], float)
        goal = np.array([self.episode, 7], float)
        return {"observation": now, "achieved_goal": now, "desired_goal": goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.np_random.integers(10**6), 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        seen = self.observe()
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {})
        has_crashed = self.episode % 3 == 0 and self.time == 5
        terminated = self.ends and (reward == 0 or has_crashed)
        return seen, reward, bool(terminated), self.time == self.length, {}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0


class TellingClock(Clock):
    """Its functions take one pair at a time, and given more, return a single wrong value."""

    def compute_reward(self, achieved, desired, info):
        return float(np.array_equal(achieved, desired)) - 1

    def compute_terminated(self, achieved, desired, info):
        return np.array_equal(achieved, desired)


class InformedClock(Clock):
    def step(self, action):
        self.time += 1
        return self.observe(), -1.0, False, False, {"cost": 1}

    def compute_reward(self, achieved, desired, info):
        return -info["cost"]


class FragileClock(Clock):
    """Its reward function stops working when it is closed."""

    def close(self):
        self.compute_reward = self.length = None

    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) + 0 * self.length


class Matching(gymnasium.Env):
    """Has goals of any space, and pays their sum, so that a goal in another form would show."""

    action_space = spaces.Discrete(2)

    def __init__(self, kind):
        self.space = {
            "discrete": spaces.Discrete(5, start=3),
            "multi": spaces.MultiDiscrete([3, 4], start=[-1, 2]),
            "image": spaces.Box(0, 255, (3, 40, 40), np.uint8),
            "table": spaces.Box(-1, 1, (2, 3), np.float64),
        }[kind]
        self.observation_space = goal_space(self.space)

    def reset(self, *, seed=None, options=None):
        self.seen = self.observation_space.sample()
        return self.seen, {}

    def step(self, action):
        self.seen = self.seen | {"achieved_goal": self.space.sample()}
        reward = self.compute_reward(self.seen["achieved_goal"], self.seen["desired_goal"], {})
        return self.seen, reward, False, False, {}

    def compute_reward(self, achieved, desired, info):
        assert self.space.contains(achieved)
        return float(np.ravel(achieved)[:5].sum()) - 2 * float(np.ravel(desired)[-1])


class Bits(gymnasium.Env):
    """Flips one bit in each step, and ends when all match the goal: the hindsight paper's task."""

    def __init__(self, count=12):
        self.observation_space = goal_space(spaces.MultiBinary(count))
        self.action_space = spaces.Discrete(count)

    def observe(self):
        bits = self.bits.copy()
        return {"observation": bits, "achieved_goal": bits, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(0, 2, (2, self.action_space.n), np.int8)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.time += 1
        reward = self.compute_reward(self.bits, self.goal, {})
        info = {"success": reward == 0}
        return self.observe(), reward, bool(reward == 0), self.time == len(self.bits), info

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0
