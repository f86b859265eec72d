"""Sample Factory's APPO on its batched path: asynchronous, or with --serial in one process."""

import argparse
import functools
import json
import tempfile

import gymnasium
import numpy as np
import torch
from encoders import Encoder
from games import ACTIONS, Games
from reporting import report, report_parameters
from sample_factory.algo.utils.context import global_model_factory
from sample_factory.algo.utils.misc import LEARNER_ENV_STEPS
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.model import encoder
from sample_factory.model.actor_critic import default_make_actor_critic_func
from sample_factory.train import make_runner


class GamesEnv(gymnasium.Env):
    """Each game is one agent of a multi-agent environment."""

    observation_space = gymnasium.spaces.Box(0, 255, (3, 64, 64), np.uint8)
    action_space, is_multiagent = ACTIONS, True

    def __init__(self, recipe, name, cfg, env_config=None, render_mode=None):
        self.num_agents = recipe["envs"]
        self._games = Games(recipe, self.num_agents, env_config.worker_index if env_config else 0)

    def reset(self, **options):
        return self._games.frames().transpose(0, 3, 1, 2), {}

    def step(self, actions):
        frames, rewards, ended = self._games.step(actions)
        return frames.transpose(0, 3, 1, 2), rewards, ended, np.zeros_like(ended), {}


class FrameEncoder(encoder.Encoder):
    def __init__(self, name, cfg, space):
        super().__init__(cfg)
        self.encoder = Encoder(name)

    def forward(self, observations):
        return self.encoder(observations["obs"])

    def get_out_size(self):
        return self.encoder.features


def make_network(recipe, cfg, *spaces):
    if cfg.serial_mode:
        torch.set_num_threads(recipe["cores"])  # Sample Factory has no option for it
    network = default_make_actor_critic_func(cfg, *spaces)
    torch.nn.init.orthogonal_(network.action_parameterization.distribution_linear.weight, 0.01)
    torch.nn.init.orthogonal_(network.critic_linear.weight)
    report_parameters(recipe, network)
    return network


def configure(recipe, serial):
    options = {
        "env": "games",
        "train_dir": tempfile.gettempdir(),
        "device": "cpu",
        "seed": recipe["seed"],
        "serial_mode": serial,
        "async_rl": not serial,
        "batched_sampling": True,
        # With two, one steps its games while the other waits for actions.
        "num_workers": 1 if serial else 2,
        "num_envs_per_worker": 1,
        "worker_num_splits": 1,
        "set_workers_cpu_affinity": False,
        "decorrelate_experience_max_seconds": 0,
        "decorrelate_envs_on_one_worker": False,
        "use_rnn": False,
        "recurrence": 1,
        "policy_initialization": "torch_default",  # keeps the encoder's own
        "obs_scale": 255.0,
        "normalize_input": False,
        "normalize_returns": recipe["normalize_rewards"],
        "rollout": recipe["unroll"],
        "batch_size": recipe["minibatch_steps"],
        "num_batches_per_epoch": recipe["batch_steps"] // recipe["minibatch_steps"],
        "num_epochs": recipe["epochs"],
        "learning_rate": recipe["learning_rate"],
        "gamma": recipe["gamma"],
        "gae_lambda": recipe["gae_lambda"],
        "ppo_clip_ratio": recipe["clip"],
        "exploration_loss_coeff": recipe["entropy_weight"],
        "value_loss_coeff": recipe["squared_error_weight"],
        "max_grad_norm": recipe["max_gradient_norm"],
    }
    argv = [f"--{name}={value}" for name, value in options.items()]
    return parse_full_cfg(parse_sf_args(argv)[0], argv)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=json.loads)
    parser.add_argument("--serial", action="store_true")
    arguments = parser.parse_args()
    recipe = arguments.recipe

    def note_update(runner, message, policy):
        if steps := message[LEARNER_ENV_STEPS]:
            report(recipe, steps=steps)

    register_env("games", functools.partial(GamesEnv, recipe))
    models = global_model_factory()
    models.register_encoder_factory(functools.partial(FrameEncoder, recipe["network"]))
    models.register_actor_critic_factory(functools.partial(make_network, recipe))
    _, runner = make_runner(configure(recipe, arguments.serial))
    runner.policy_msg_handlers[LEARNER_ENV_STEPS].append(note_update)
    raise SystemExit(runner.init() or runner.run())


if __name__ == "__main__":
    main()
