"""Gymnasium-Robotics' tasks for goals.py. It needs no Headrace, as Stable-Baselines3 runs it too.

As a program, this trains Stable-Baselines3's SAC with HER: goal_tasks.py ENV_ID SEED LOG_FILE
"""

import sys
import time
from pathlib import Path

import gymnasium
import gymnasium_robotics

gymnasium.register_envs(gymnasium_robotics)


class LogSuccess(gymnasium.Wrapper):
    """Appends a line for each episode, with the time and whether its last step was at the goal."""

    def __init__(self, env, path):
        super().__init__(env)
        self._path = Path(path)

    def step(self, action):
        result = *_, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            with self._path.open("a") as file:
                print(time.monotonic(), int(info["is_success"]), file=file)
        return result


def train_stable_baselines(env_id, seed, path):
    """Uses the tuned settings of RL Baselines3 Zoo for SAC on FetchReach."""
    import torch
    from stable_baselines3 import SAC, HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    torch.set_num_threads(1)  # a second one only slows networks this small
    env = DummyVecEnv([lambda: LogSuccess(gymnasium.make(env_id), path)])
    SAC(
        "MultiInputPolicy",
        VecNormalize(env),
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs={"goal_selection_strategy": "future", "n_sampled_goal": 4},
        policy_kwargs={"net_arch": [64, 64]},
        batch_size=256,
        gamma=0.95,
        learning_rate=1e-3,
        learning_starts=1000,
        seed=int(seed),
    ).learn(sys.maxsize)


if __name__ == "__main__":
    train_stable_baselines(*sys.argv[1:])
