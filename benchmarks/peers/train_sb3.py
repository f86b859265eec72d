"""Stable-Baselines3's PPO, in one process with a thread for each core."""

import json
import sys

import torch
from encoders import Encoder
from games import ACTIONS, FRAME, Games
from reporting import report, report_parameters
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize


class ReportingPpo(PPO):
    def run(self, recipe, steps):
        self._recipe = recipe
        report_parameters(recipe, self.policy)
        self.learn(steps)

    def train(self):
        super().train()
        # Only CartPole fills this buffer: Games reports its own returns.
        returns = [episode["r"] for episode in self.ep_info_buffer]
        self.ep_info_buffer.clear()
        report(self._recipe, steps=self.num_timesteps, returns=returns)


class GamesEnv(VecEnv):
    def __init__(self, recipe):
        self._games = Games(recipe, recipe["envs"])
        super().__init__(recipe["envs"], FRAME, ACTIONS)

    def reset(self):
        return self._games.frames()

    def step_async(self, actions):
        self._actions = actions

    def step_wait(self):
        return *self._games.step(self._actions), [{} for _ in range(self.num_envs)]

    def get_attr(self, attr_name, indices=None):
        return [None] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def set_attr(self, *arguments, **options): ...
    def env_method(self, *arguments, **options): ...
    def close(self): ...


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, name):
        encoder = Encoder(name)
        super().__init__(space, encoder.features)
        self.encoder = encoder

    def forward(self, pixels):
        return self.encoder(pixels)


def train_procgen(recipe):
    torch.set_num_threads(recipe["cores"])
    env = GamesEnv(recipe)
    if recipe["normalize_rewards"]:
        env = VecNormalize(env, norm_obs=False, gamma=recipe["gamma"])
    policy = {
        "features_extractor_class": Extractor,
        "features_extractor_kwargs": {"name": recipe["network"]},
        "net_arch": [],
        "ortho_init": False,  # it cannot write to channels-last weights
    }
    model = ReportingPpo(
        "CnnPolicy",
        env,
        policy_kwargs=policy,
        n_steps=recipe["batch_steps"] // recipe["envs"],
        batch_size=recipe["minibatch_steps"],
        n_epochs=recipe["epochs"],
        learning_rate=recipe["learning_rate"],
        gamma=recipe["gamma"],
        gae_lambda=recipe["gae_lambda"],
        clip_range=recipe["clip"],
        ent_coef=recipe["entropy_weight"],
        vf_coef=recipe["squared_error_weight"],
        max_grad_norm=recipe["max_gradient_norm"],
        seed=recipe["seed"],
    )
    model.policy.init_weights(model.policy.action_net, gain=0.01)
    model.policy.init_weights(model.policy.value_net, gain=1)
    model.run(recipe, sys.maxsize)


def train_cartpole(recipe):
    """With the tuned settings of RL Baselines3 Zoo, whose schedules end at 100,000 steps."""
    torch.set_num_threads(1)  # a second one only slows a network this small
    env = make_vec_env(recipe["env"], 8, recipe["seed"])
    model = ReportingPpo(
        "MlpPolicy",
        env,
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        learning_rate=lambda remaining: 1e-3 * remaining,
        gamma=0.98,
        gae_lambda=0.8,
        clip_range=lambda remaining: 0.2 * remaining,
        ent_coef=0.0,
        seed=recipe["seed"],
    )
    model.run(recipe, 100_000)


if __name__ == "__main__":
    recipe = json.loads(sys.argv[1])
    (train_cartpole if recipe["env"] == "CartPole-v1" else train_procgen)(recipe)
