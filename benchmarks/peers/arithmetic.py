"""Counts the arithmetic that a step of a work needs, and measures how fast the cores can do it.

Only the matrix products of plain networks count, so every system is credited with the same work.
As a program, this prints the cores' rate in FLOP/s.
"""

import itertools
import os
import time

_MATRIX_SIZE, _SECONDS = 1024, 1.5


def _passes(sizes):
    """Returns an MLP's FLOPs for one row: forward, and forward with the weights' gradients."""
    layers = [2 * inputs * outputs for inputs, outputs in itertools.pairwise(sizes)]
    return sum(layers), 3 * sum(layers) - layers[0]  # the input needs no gradient


def flops_per_step(recipe):
    """Returns the FLOPs of acting for one step and training on it, or None for a CNN."""
    if recipe["network"] != "mlp":
        return None
    inputs, hidden, actions = recipe["observation_size"], recipe["hidden"], recipe["action_size"]
    if recipe["type"] == "ppo":
        networks = (_passes((inputs, *hidden, outputs)) for outputs in (actions, 1))
        return sum(forward + recipe["epochs"] * training for forward, training in networks)
    actor, actor_training = _passes((inputs, *hidden, 2 * actions))
    critic, critic_training = _passes((inputs + actions, *hidden, 1))
    critics_step = actor + 2 * (critic + critic_training)
    actor_step = actor_training + 2 * (2 * critic)  # both critics, forward and back to the action
    rows = recipe["samples_per_insert"] * recipe["epochs"]
    return actor + rows * (critics_step + actor_step / recipe["policy_delay"])


def matrix_rate():
    """Returns the best rate of large fp32 products on all cores."""
    import torch  # the harness must not load it: see recipe.py

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    left, right, result = torch.rand(3, _MATRIX_SIZE, _MATRIX_SIZE)
    times = [time.perf_counter()]
    while times[-1] - times[0] < _SECONDS:
        torch.mm(left, right, out=result)
        times.append(time.perf_counter())
    return 2 * _MATRIX_SIZE**3 / min(end - start for start, end in itertools.pairwise(times))


if __name__ == "__main__":
    print(matrix_rate())
