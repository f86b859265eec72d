"""Refuses settings that need more memory than the machine has. Each estimate is a lower bound."""

import math

import numpy as np

from ..agents.fields import trajectory_fields
from ..agents.spec import RunSpec
from ..core.errors import ConfigError
from ..core.machine import usable_memory
from ..core.units import format_bytes
from .config import Experiment

_BYTES_FOR_A_WEIGHT = 12  # itself, and the copies that are published and saved
_BYTES_FOR_A_PROCESS = 50e6
_MOST_MACHINES = 64  # over which the ranks may spread a batch


def check_sizes(experiment: Experiment, spec: RunSpec) -> None:
    for name, own in spec.policies.items():
        group = spec.spaces.policies.get(name)
        _check_policy(experiment, own, len(group.agents) if group else 1)


def _check_policy(experiment: Experiment, spec: RunSpec, agents: int) -> None:
    network = spec.network
    trajectory = sum(
        (field.rows or 0) * math.prod(field.shape) * np.dtype(field.dtype).itemsize
        for field in trajectory_fields(spec).values()
    )
    trajectories = experiment.algorithm.batch_steps // spec.actor.unroll
    hidden = network.hidden or 0
    weights = {
        "network.hidden": hidden * (hidden if network.type == "mlp" else 64),
        "network.width": 9 * (32 * network.width) ** 2,
        "network.memory_size": 3 * network.state_size * network.memory_size // 2,
    }
    for setting, count in weights.items():
        _check("The network", count * _BYTES_FOR_A_WEIGHT, setting)
    unroll = trajectory * spec.actor.envs * agents
    _check("An actor's unroll", unroll, "actor.envs or actor.unroll")
    _check("A batch", trajectory * trajectories / _MOST_MACHINES, "algorithm.batch_steps")


def check_processes(experiment: Experiment) -> None:
    """For a run whose parts are all on this machine."""
    actor = experiment.actor
    count = experiment.learner.count + actor.count * (1 + min(experiment.env.processes, actor.envs))
    settings = "actor.count, learner.count or env.processes"
    _check(f"Starting {count:,} processes", count * _BYTES_FOR_A_PROCESS, settings)


def _check(what: str, size: float, setting: str) -> None:
    if size > (memory := usable_memory()):
        raise ConfigError(
            f"{what} needs over {format_bytes(size)}, and this machine has "
            f"{format_bytes(memory)}. Lower {setting}."
        )
