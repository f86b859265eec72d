"""A water tank, the controller that runs it today, and a log of the two.

    python tank.py      writes tank.csv, and prints the controller's mean return

docs/datasets.md goes from that log to a policy that beats the controller.
"""

import csv

import gymnasium
import numpy as np
from gymnasium import spaces


class Tank(gymnasium.Env):
    """A valve fills a tank that others draw from. Each centimetre off the target costs 0.01.

    An observation is the level and the target in cm, and the demand in l/s. The action is how far
    the valve is open, in percent.
    """

    observation_space = spaces.Box(0, np.float32([200, 200, 10]))
    action_space = spaces.Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.target, self.demand = self.np_random.uniform([40, 60, 1], [160, 140, 5])
        return np.float32([self.level, self.target, self.demand]), {}

    def step(self, action):
        inflow = 14 * (action[0] / 100) ** 1.5
        outflow = self.demand + 0.25 * np.sqrt(self.level)
        self.level = np.clip(self.level + inflow - outflow, 0, 200)
        self.demand = np.clip(self.demand + self.np_random.normal(0, 0.2), 1, 5)
        observation = np.float32([self.level, self.target, self.demand])
        return observation, -abs(self.level - self.target) / 100, False, False, {}


gymnasium.register("Tank-v0", Tank, max_episode_steps=60)


def controller(observation):
    """This proportional controller is slow, and takes no notice of the demand."""
    level, target, _ = observation
    return np.clip([52 + 0.8 * (target - level)], 10, 90)


def play(act, seed):
    """Yields the observation, the action and the reward of each step of an episode."""
    env = gymnasium.make("Tank-v0")
    observation, _ = env.reset(seed=seed)
    is_over = False
    while not is_over:
        action = act(observation)
        next_observation, reward, _, is_over, _ = env.step(action)
        yield observation, action, reward
        observation = next_observation


def mean_return(act, episodes=100):
    """Scores a controller or a policy, always on the same episodes, none of which is in the log."""
    seeds = range(10_000, 10_000 + episodes)
    return sum(reward for seed in seeds for _, _, reward in play(act, seed)) / episodes


def write_log(path, episodes=100):
    with open(path, "w", newline="") as file:  # noqa: PTH123
        rows = csv.writer(file)
        rows.writerow(["batch", "level", "target", "demand", "valve", "reward"])
        for episode in range(episodes):
            for observation, action, reward in play(controller, episode):
                rows.writerow([episode, *(f"{x:.3f}" for x in (*observation, *action, reward))])


if __name__ == "__main__":
    write_log("tank.csv")
    print(f"The controller's mean return is {mean_return(controller):.2f}.")
