"""Refuses a run that cannot go on from its checkpoint, or that needs more memory than there is."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..agents.fields import trajectory_fields
from ..agents.spec import RunSpec
from ..core.credentials import mask
from ..core.errors import ConfigError, format_bytes
from ..core.machine import usable_memory
from ..core.protocol import RUN_SPEC
from ..core.spaces import Spaces
from ..runs.checkpoints import readable_states
from ..runs.folder import checkpoints_in
from .config import Experiment, config_class
from .job import Job

_BYTES_FOR_A_WEIGHT = 12  # itself, and the copies that are published and saved
_BYTES_FOR_A_PROCESS = 50e6
_MOST_SPEC_BYTES = 64_000
_MOST_MACHINES = 64  # over which the ranks may spread a batch


def nothing_to_resume(folder: Path) -> ConfigError:
    return ConfigError(
        f"{folder} has no checkpoint to resume from. Check --out, or start a run without --resume."
    )


def check_resumable(job: Job) -> None:
    folder = job.folder
    new = job.spec
    if not checkpoints_in(folder):
        raise nothing_to_resume(folder)
    for state in list(readable_states(folder).values())[-1:]:
        old = state.spec
        fixed = {
            "env.id": (old.env.id, new.env.id),
            **_of_the_policy(old, new),
            "self_play.enabled": (bool(old.self_play), bool(new.self_play)),
            "algorithm.type": (state.algorithm["type"], job.algorithm.type),
        }
        if "muon" in (kinds := (state.algorithm.get("optimizer", "adam"), job.algorithm.optimizer)):
            fixed["algorithm.optimizer"] = kinds  # its state is not Adam's
        fixed["the agent's plan"] = (old.plan.name, new.plan.name)
        if not old.plan.is_on_policy:  # what was trained on, or is in the buffer, has this length
            fixed["actor.unroll"] = (old.actor.unroll, new.actor.unroll)
        if old.dataset and new.dataset:
            fixed["seed"] = (old.seed, new.seed)
            fixed["dataset.held_out"] = (old.dataset.held_out, new.dataset.held_out)
        _check_same(folder, fixed, "resumed", "start a run in another folder")
        if old.dataset != new.dataset:
            raise ConfigError(f"{folder} was trained on another dataset. Change dataset.path back.")
        if found := old.spaces.difference(new.spaces, "there", "now"):
            raise ConfigError(f"{folder} was trained on other spaces: {found}. Change `env` back.")
        if state.counters.stage > len(job.curriculum.later):
            raise ConfigError(f"{folder} is in stage {state.counters.stage}: restore `curriculum`.")


def check_startable(folder: Path, new: RunSpec) -> None:
    if not (states := readable_states(folder)):
        raise ConfigError(f"There are no checkpoints in {folder}. Set start_from to a run folder.")
    old = states[max(states)].spec
    before, after = (
        spec.spaces.map(lambda own: Spaces(observations=own.observations, actions=own.actions))
        for spec in (old, new)
    )
    if found := before.difference(after, "there", "here"):
        raise ConfigError(
            f"{folder} was trained on other spaces: {found}. Change `env` or start_from."
        )
    then, now = (
        config_class(spec.agent_type).policy_kind or spec.agent_type for spec in (old, new)
    )
    if then != now:
        raise ConfigError(
            f"The {then} policy of {folder} cannot stand in for this run's {now} policy. "
            "Change algorithm.type, or start_from."
        )
    _check_same(folder, _of_the_policy(old, new), "started from", "remove start_from")


def _of_the_policy(old: RunSpec, new: RunSpec) -> dict[str, tuple[Any, Any]]:
    keys = new.network.shaping() | old.network.shaping()
    fixed = {f"network.{k}": (getattr(old.network, k), getattr(new.network, k)) for k in keys}
    then, now = ({k: sorted(g.agents) for k, g in s.spaces.policies.items()} for s in (old, new))
    frames = (old.env.frame_stack, new.env.frame_stack)
    return {"env.frame_stack": frames, "policies": (then, now), **fixed}


def _check_same(
    folder: Path, fixed: Mapping[str, tuple[Any, Any]], verb: str, way_out: str
) -> None:
    for setting, values in fixed.items():
        then, now = map(mask, values)  # a password may change, or be known only to one side
        if then != now:
            raise ConfigError(
                f"{folder} was trained with {setting} = {then!r}, so it cannot be {verb} with "
                f"{now!r}. Change it back, or {way_out}."
            )


def check_sizes(experiment: Experiment, spec: RunSpec) -> None:
    for name, own in spec.policies.items():
        _check_policy(experiment, own, spec.spaces.rows_in_a_copy(name))
    if len(spec.to_metadata(finished=False)[RUN_SPEC]) > _MOST_SPEC_BYTES:
        raise ConfigError(
            f"The spaces, the agents' names and env.args must compress to {_MOST_SPEC_BYTES:,} "
            "bytes, to travel with the weights. Shorten them, or have the environment read a file."
        )


def _check_policy(experiment: Experiment, spec: RunSpec, agents: int) -> None:
    network = spec.network
    trajectory = sum(
        (field.rows or 0) * math.prod(field.shape) * np.dtype(field.dtype).itemsize
        for field in trajectory_fields(spec, experiment.algorithm.extras(spec.spaces)).values()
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
    count = experiment.learner.count + actor.count * (
        1 + min(actor.processes(experiment.env), actor.envs)
    )
    settings = "actor.count, learner.count or env.processes"
    _check(f"Starting {count:,} processes", count * _BYTES_FOR_A_PROCESS, settings)


def _check(what: str, size: float, setting: str) -> None:
    if size > (memory := usable_memory()):
        raise ConfigError(
            f"{what} needs over {format_bytes(size)}, and this machine has "
            f"{format_bytes(memory)}. Lower {setting}."
        )
