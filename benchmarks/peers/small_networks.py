"""The works on vectors, for Stable-Baselines3 and for SBX, which has the same interface."""

import sys

import numpy as np
from pendulums import Pendulums
from reporting import report
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv


class BatchedEnv(VecEnv):
    """This is what a `VecEnv` must have besides `reset` and `step_wait`."""

    def step_async(self, actions):
        self._actions = actions

    def get_attr(self, attr_name, indices=None):
        return [None] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def set_attr(self, *arguments, **options): ...
    def env_method(self, *arguments, **options): ...
    def close(self): ...


class PendulumsEnv(BatchedEnv):
    def __init__(self, recipe):
        self._env, self._seed = Pendulums(recipe["envs"]), recipe["seed"]
        self._no_infos = [{}] * recipe["envs"]
        spaces = (Pendulums.single_observation_space, Pendulums.single_action_space)
        super().__init__(recipe["envs"], *spaces)

    def reset(self):
        return self._env.reset(seed=self._seed)[0]

    def step_wait(self):
        observations, rewards, _, truncated, info = self._env.step(self._actions)
        infos = [
            {"TimeLimit.truncated": True, "terminal_observation": observation}
            for observation in info.get("final_obs", ())
        ]
        return observations, rewards.astype(np.float32), truncated, infos or self._no_infos


def reporting(algorithm, recipe):
    """Returns a subclass of the algorithm that reports after each update."""

    class Reporting(algorithm):
        def train(self, *arguments, **options):
            super().train(*arguments, **options)
            # Only environments with a Monitor fill this buffer.
            returns = [episode["r"] for episode in self.ep_info_buffer]
            self.ep_info_buffer.clear()
            report(recipe, steps=self.num_timesteps, returns=returns)

    return Reporting


def _swing(package, recipe, policy):
    model = reporting(package.PPO, recipe)(
        "MlpPolicy",
        PendulumsEnv(recipe),
        policy_kwargs={"net_arch": recipe["hidden"], **policy},
        n_steps=recipe["unroll"],
        batch_size=recipe["minibatch_steps"],
        n_epochs=recipe["epochs"],
        learning_rate=recipe["learning_rate"],
        seed=recipe["seed"],
    )
    return model, sys.maxsize


def _cartpole(package, recipe, policy):
    """Uses the tuned settings of RL Baselines3 Zoo, whose schedules end at 100,000 steps."""
    epochs = 20
    report(recipe, own_settings={"epochs": epochs})
    model = reporting(package.PPO, recipe)(
        "MlpPolicy",
        make_vec_env(recipe["env"], 8, recipe["seed"]),
        policy_kwargs={"net_arch": recipe["hidden"], **policy},
        n_steps=32,
        batch_size=256,
        n_epochs=epochs,
        learning_rate=lambda remaining: 1e-3 * remaining,
        gamma=0.98,
        gae_lambda=0.8,
        clip_range=lambda remaining: 0.2 * remaining,
        ent_coef=0.0,
        seed=recipe["seed"],
    )
    return model, 100_000


def _sac(package, recipe, policy):
    """Takes as many gradient steps at a time as Headrace does, which suits SBX's compiled loop."""
    vector_steps = max(1, round(recipe["steps_per_update"] / recipe["envs"]))
    rows = vector_steps * recipe["envs"] * recipe["samples_per_insert"] * recipe["epochs"]
    delay = {"policy_delay": recipe["policy_delay"]}
    if package.__name__ == "stable_baselines3":  # its SAC has no such setting
        report(recipe, own_settings={"policy_delay": 1})
        delay = {}
    model = reporting(package.SAC, recipe)(
        "MlpPolicy",
        make_vec_env(recipe["env"], recipe["envs"], recipe["seed"]),
        policy_kwargs={"net_arch": recipe["hidden"], **policy},
        batch_size=recipe["minibatch_steps"],
        train_freq=vector_steps,
        gradient_steps=round(rows / recipe["minibatch_steps"]),
        learning_starts=recipe["minibatch_steps"],
        seed=recipe["seed"],
        **delay,
    )
    return model, sys.maxsize


def build(package, recipe, **policy):
    """Returns the package's model for the recipe, and the number of steps to train it for."""
    if recipe["type"] == "sac":
        return _sac(package, recipe, policy)
    return (_cartpole if recipe["env"] == "CartPole-v1" else _swing)(package, recipe, policy)
