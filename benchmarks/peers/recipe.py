"""Prints as JSON the settings that Headrace would train with, for the peers to follow.

    python benchmarks/peers/recipe.py PRESET_OR_FILE [KEY=VALUE]...

It is a program of its own because libraries loaded by the harness would share Headrace's pages,
and so lower its PSS.
"""

import json
import sys

import torch

from headrace.agents.factory import make_policy
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather
from headrace.nets.devices import uses_bf16


def main(source, *assignments):
    experiment, spaces = resolve(gather(source, {}, assignments))
    network = make_policy(experiment.spec(spaces), torch.device("cpu"))
    recipe = {
        **experiment.algorithm.model_dump(mode="json"),
        # Headrace halves the squared error before weighting it, and no peer's PPO does.
        "squared_error_weight": experiment.algorithm.value_weight / 2,
        "env": experiment.env.id,
        "env_args": experiment.env.args,
        "envs": experiment.actor.envs * experiment.actor.count,
        "unroll": experiment.actor.unroll,
        "network": experiment.network.type,
        "parameters": sum(weight.numel() for weight in network.parameters()),
        "headrace_precision": "bf16"
        if uses_bf16(experiment.network, torch.device("cpu"))
        else "fp32",
    }
    print(json.dumps(recipe))


if __name__ == "__main__":
    main(*sys.argv[1:])
