"""rsl_rl's PPO on the batched pendulums, in one process with a thread for each core."""

import itertools
import json
import sys

import torch
from pendulums import EPISODE_STEPS, Pendulums
from reporting import report, report_parameters
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict


class PendulumsEnv(VecEnv):
    def __init__(self, recipe):
        self.num_envs, self.num_actions = recipe["envs"], recipe["action_size"]
        self.max_episode_length, self.device, self.cfg = EPISODE_STEPS, "cpu", {}
        self._env = Pendulums(self.num_envs, self.device)
        self._observations, _ = self._env.reset(seed=recipe["seed"])

    def get_observations(self):
        return TensorDict({"state": self._observations}, [self.num_envs])

    def step(self, actions):
        self._observations, rewards, _, truncated, _ = self._env.step(actions)
        return self.get_observations(), rewards, truncated, {"time_outs": truncated}


def main(recipe):
    torch.manual_seed(recipe["seed"])
    torch.set_num_threads(recipe["cores"])
    network = {"class_name": "MLPModel", "hidden_dims": recipe["hidden"], "activation": "tanh"}
    settings = {
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
        "obs_groups": {"actor": ["state"], "critic": ["state"]},
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": recipe["epochs"],
            "num_mini_batches": recipe["batch_steps"] // recipe["minibatch_steps"],
            "learning_rate": recipe["learning_rate"],
        },
        "num_steps_per_env": recipe["unroll"],
        "save_interval": sys.maxsize,
    }
    runner = OnPolicyRunner(PendulumsEnv(recipe), settings)
    report_parameters(recipe, torch.nn.ModuleList([runner.alg.actor, runner.alg.critic]))
    for updates in itertools.count(1):
        runner.learn(1)
        report(recipe, steps=updates * recipe["batch_steps"])


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
