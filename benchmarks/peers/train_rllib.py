"""RLlib's IMPALA, or with --ppo its synchronous PPO. Run it only through compare.py.

Ray asks cloud metadata servers about the machine, so it must have loopback only.
"""

import argparse
import json
import os
import socket

import gymnasium
import numpy as np
import ray
import torch
from encoders import Encoder
from games import ACTIONS, FRAME, Games
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.tune import register_env
from reporting import report, report_parameters
from torch import nn

_MOST_IMPALA_ENVS = 32
"""More would shorten the fragments, each of which costs the learner one row of padding."""


class GamesEnv(gymnasium.vector.VectorEnv):
    """RLlib expects a reset to take a step, so it leaves out each episode's first transition."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
    single_observation_space, single_action_space = FRAME, ACTIONS

    def __init__(self, recipe, count):
        self._recipe, self.num_envs = recipe, count
        self.observation_space = gymnasium.vector.utils.batch_space(FRAME, self.num_envs)
        self.action_space = gymnasium.vector.utils.batch_space(ACTIONS, self.num_envs)

    def reset(self, *, seed=None, options=None):
        # This seed is all that tells one runner from another.
        self._games = Games(self._recipe, self.num_envs, seed or 0)
        return self._games.frames(), {}

    def step(self, actions):
        frames, rewards, ended = self._games.step(actions)
        return frames, rewards, ended, np.zeros_like(ended), {}


class Network(TorchRLModule, ValueFunctionAPI):
    """Scales the frames itself, so that they travel to the learner as bytes."""

    def setup(self):
        self.encoder = Encoder(self.model_config["network"])
        self.action_head = nn.Linear(self.encoder.features, int(ACTIONS.n))
        self.value_head = nn.Linear(self.encoder.features, 1)
        for head, gain in ((self.action_head, 0.01), (self.value_head, 1)):
            nn.init.orthogonal_(head.weight, gain)
            nn.init.zeros_(head.bias)

    def _encode(self, batch):
        return self.encoder(batch[Columns.OBS].permute(0, 3, 1, 2).float().div_(255))

    def _forward(self, batch, **options):
        return {Columns.ACTION_DIST_INPUTS: self.action_head(self._encode(batch))}

    def _forward_train(self, batch, **options):
        hidden = self._encode(batch)
        return {Columns.ACTION_DIST_INPUTS: self.action_head(hidden), Columns.EMBEDDINGS: hidden}

    def compute_values(self, batch, embeddings=None):
        if embeddings is None:
            with torch.no_grad():  # only advantages are computed from these
                embeddings = self._encode(batch)
        return self.value_head(embeddings)[:, 0]


def impala_config(recipe):
    """An update is one minibatch, and runs in a thread of the driver."""
    if recipe["epochs"] != 1:
        raise SystemExit("RLlib's IMPALA is counted here for one epoch only: use rllib-ppo.")
    config, envs = IMPALAConfig(), min(recipe["envs"], _MOST_IMPALA_ENVS)

    class ReportingLearner(config.get_default_learner_class()):
        _steps = 0

        def compute_loss_for_module(self, *, batch, **options):
            self._steps += int(batch[Columns.LOSS_MASK].sum())
            return super().compute_loss_for_module(batch=batch, **options)

        def apply_gradients(self, gradients):
            super().apply_gradients(gradients)
            report(recipe, steps=self._steps)

    return (
        config.env_runners(
            num_env_runners=1,
            num_envs_per_env_runner=envs,
            rollout_fragment_length=recipe["minibatch_steps"] // envs,
        )
        .learners(learner_class=ReportingLearner)
        .training(
            train_batch_size_per_learner=recipe["minibatch_steps"],
            timeout_s_sampler_manager=0.05,  # at 0, the driver spins on a core of its own
        )
    )


def ppo_config(recipe):
    # A batch has rows of padding, which would spill over into a second, whole minibatch.
    is_one_minibatch = recipe["minibatch_steps"] == recipe["batch_steps"]
    return (
        PPOConfig()
        .env_runners(num_env_runners=2, num_envs_per_env_runner=recipe["envs"] // 2)
        .training(
            train_batch_size_per_learner=recipe["batch_steps"],
            minibatch_size=None if is_one_minibatch else recipe["minibatch_steps"],
            lambda_=recipe["gae_lambda"],
            clip_param=recipe["clip"],
            use_kl_loss=False,
            vf_clip_param=float("inf"),
        )
    )


def build(config, recipe):
    register_env("games", lambda env_config: GamesEnv(recipe, env_config["num_envs"]))
    module = RLModuleSpec(Network, model_config={"network": recipe["network"]})
    return (
        config.environment("games")
        .env_runners(gym_env_vectorize_mode="vector_entry_point")
        .rl_module(rl_module_spec=module)
        .training(
            num_epochs=recipe["epochs"],
            lr=recipe["learning_rate"],
            gamma=recipe["gamma"],
            entropy_coeff=recipe["entropy_weight"],
            vf_loss_coeff=recipe["squared_error_weight"],
            grad_clip=recipe["max_gradient_norm"],
        )
        .debugging(seed=recipe["seed"])
        .build_algo()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe", type=json.loads)
    parser.add_argument("--ppo", action="store_true")
    parser.add_argument("--threaded", action="store_true", help="a learner thread for each core")
    arguments = parser.parse_args()
    recipe = arguments.recipe
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("this has more than loopback: run it through compare.py")

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    torch.set_num_threads(recipe["cores"] if arguments.threaded else 1)
    ray.init(
        address="local",
        num_cpus=max(2, recipe["cores"]),
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    algorithm = build((ppo_config if arguments.ppo else impala_config)(recipe), recipe)
    algorithm.learner_group.foreach_learner(
        lambda learner: report_parameters(recipe, learner.module["default_policy"])
    )
    while True:
        result = algorithm.train()
        if arguments.ppo:  # an iteration trains on all that it sampled
            report(recipe, steps=int(result["env_runners"]["num_env_steps_sampled_lifetime"]))


if __name__ == "__main__":
    main()
