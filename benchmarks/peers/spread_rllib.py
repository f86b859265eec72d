"""RLlib's PPO on simple_spread, with one shared policy. Run it only through spread.py.

Ray asks cloud metadata servers about the machine, so it must have loopback only.
"""

import json
import os
import socket
import sys

import ray
import torch
from mpe2 import simple_spread_v4
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune import register_env

AGENTS = 3

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("This has more than loopback: run it through spread.py.")
runners, envs = map(int, sys.argv[1:])
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
torch.set_num_threads(1)
ray.init(address="local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
register_env("spread", lambda _: ParallelPettingZooEnv(simple_spread_v4.parallel_env()))
algorithm = (
    PPOConfig()
    .environment("spread")
    .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    .env_runners(num_env_runners=runners, num_envs_per_env_runner=envs)
    .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False))
    # Its batch counts the game's steps, and its minibatch the agents'.
    .training(
        train_batch_size_per_learner=1024, minibatch_size=256, num_epochs=4, use_kl_loss=False
    )
    .build_algo()
)
while True:
    steps = int(algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"])
    print(json.dumps({"steps": AGENTS * steps}), flush=True)
