"""Stable-Baselines3, in one process with a thread for each core."""

import json
import sys

import stable_baselines3
import torch
from encoders import Encoder
from games import ACTIONS, FRAME, Games
from reporting import report_parameters
from small_networks import BatchedEnv, build, reporting
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize


class GamesEnv(BatchedEnv):
    def __init__(self, recipe):
        self._games = Games(recipe, recipe["envs"])
        super().__init__(recipe["envs"], FRAME, ACTIONS)

    def reset(self):
        return self._games.frames()

    def step_wait(self):
        return *self._games.step(self._actions), [{} for _ in range(self.num_envs)]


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
    model = reporting(stable_baselines3.PPO, recipe)(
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
    report_parameters(recipe, model.policy)
    model.learn(sys.maxsize)


def train_on_vectors(recipe):
    # With CartPole's small minibatches, a second thread only slows it.
    torch.set_num_threads(1 if recipe["env"] == "CartPole-v1" else recipe["cores"])
    model, steps = build(stable_baselines3, recipe)
    is_sac = recipe["type"] == "sac"  # whose policy also holds the target critics
    trained = torch.nn.ModuleList([model.actor, model.critic]) if is_sac else model.policy
    report_parameters(recipe, trained)
    model.learn(steps)


if __name__ == "__main__":
    recipe = json.loads(sys.argv[1])
    (train_on_vectors if recipe["network"] == "mlp" else train_procgen)(recipe)
