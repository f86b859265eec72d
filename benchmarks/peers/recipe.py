"""Prints as JSON the settings that Headrace would train with, for the peers to follow.

    python benchmarks/peers/recipe.py PRESET_OR_FILE [KEY=VALUE]...

It is a program of its own because libraries loaded by the harness would share Headrace's pages,
and so lower its PSS.
"""

import json
import math
import sys

import torch

from headrace.agents.factory import make_agent
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.nets.devices import uses_bf16


def main(source, *assignments):
    experiment, spaces = resolve(gather(source, {}, assignments))
    algorithm, is_sac = experiment.algorithm, experiment.algorithm.type == "sac"
    agent = make_agent(experiment.spec(spaces), algorithm, torch.device("cpu"))
    trained = [weight for weight in agent.parameters() if weight.requires_grad]
    recipe = {
        **algorithm.model_dump(mode="json"),
        "env": experiment.env.id,
        "env_args": experiment.env.args,
        "envs": experiment.actor.envs * experiment.actor.count,
        "unroll": experiment.actor.unroll,
        "network": experiment.network.type,
        "hidden": experiment.network.layer_sizes(256 if is_sac else 64, 2),
        "observation_size": sum(math.prod(part.shape) for part in spaces.observations.values()),
        "action_size": sum(head.size for head in spaces.actions.values()),
        "parameters": sum(weight.numel() for weight in trained),
        "headrace_precision": "bf16"
        if uses_bf16(experiment.network, torch.device("cpu"))
        else "fp32",
    }
    if is_sac:
        recipe["samples_per_insert"] = experiment.replay.samples_per_insert
        recipe["steps_per_update"] = algorithm.batch_steps / recipe["samples_per_insert"]
    else:
        # Headrace halves the squared error before weighting it, and no peer's PPO does.
        recipe["squared_error_weight"] = algorithm.value_weight / 2
    print(json.dumps(recipe))


if __name__ == "__main__":
    main(*sys.argv[1:])
