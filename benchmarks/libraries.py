"""Headrace's own optimiser class and distributions beside torch's, on one thread.

python benchmarks/libraries.py
"""

import json
import statistics
import subprocess
import sys
import timeit

import torch
from torch import distributions

from headrace.nets.distributions import Categorical, Gaussian

ROUNDS = 5
OPTIMISERS = {
    "ours": "Adam(network.parameters(), 1e-3)",
    "torch": "torch.optim.Adam(network.parameters(), 1e-3, eps=1e-5, fused=True)",
}
IN_A_NEW_PROCESS = """
import json, time, timeit, psutil, torch
from headrace.agents.optimizers import Adam

torch.set_num_threads(1)
network = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(6)))
network(torch.ones(64)).sum().backward()
started, before = time.perf_counter(), psutil.Process().memory_info().rss
optimiser = {}
optimiser.step()
print(json.dumps({{
    "Adam, to its first step, ms": 1e3 * (time.perf_counter() - started),
    "Adam, added RSS, MB": (psutil.Process().memory_info().rss - before) / 1e6,
    "Adam, a step, µs": 1e3 * timeit.timeit(optimiser.step, number=1000),
}}))
"""
DISTRIBUTIONS = {
    "Categorical": {
        "ours": lambda outputs: Categorical(outputs, None),
        "torch": lambda outputs: distributions.Categorical(logits=outputs, validate_args=False),
    },
    "Gaussian": {
        "ours": lambda outputs: Gaussian(outputs, outputs[0]),
        "torch": lambda outputs: distributions.Independent(
            distributions.Normal(outputs, outputs[0].exp(), validate_args=False), 1, False
        ),
    },
}


def time_optimiser(side):
    command = [sys.executable, "-P", "-c", IN_A_NEW_PROCESS.format(OPTIMISERS[side])]
    return json.loads(subprocess.check_output(command, timeout=120))


def time_distribution(name, side):
    make = DISTRIBUTIONS[name][side]
    few, many = torch.randn(16, 6), torch.randn(256, 6, requires_grad=True)
    taken = make(many).sample().detach()

    @torch.inference_mode()
    def act():
        distribution = make(few)
        distribution.log_prob(distribution.sample())

    def learn():
        distribution = make(many)
        (distribution.log_prob(taken) + distribution.entropy()).sum().backward()

    return {
        f"{name}, acting in 16 environments, µs": 1e3 * timeit.timeit(act, number=1000),
        f"{name}, a gradient of 256 steps, µs": 1e3 * timeit.timeit(learn, number=1000),
    }


def main():
    torch.set_num_threads(1)
    found = {}
    for _ in range(ROUNDS):
        for side in ("ours", "torch"):
            results = time_optimiser(side)
            for name in DISTRIBUTIONS:
                results |= time_distribution(name, side)
            for what, value in results.items():
                found.setdefault(what, {}).setdefault(side, []).append(value)
    for what, sides in found.items():
        ours, theirs = (statistics.median(sides[side]) for side in ("ours", "torch"))
        print(f"{what}: ours {ours:,.0f}, torch's {theirs:,.0f}, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
