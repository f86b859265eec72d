"""Refuses a run that cannot continue from its checkpoint, or that needs too much memory."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..agents.fields import trajectory_fields
from ..agents.spec import RunSpec
from ..core.credentials import mask
from ..core.errors import ConfigError, format_bytes
from ..core.imports import is_import_path
from ..core.machine import usable_memory
from ..core.objects import is_given
from ..core.protocol import RUN_SPEC
from ..core.spaces import Spaces
from ..envs.names import FAMILIES, GAMES
from ..runs.checkpoints import readable_states
from ..runs.folder import checkpoints_in
from .config import Experiment, config_class
from .job import Job

_BYTES_PER_WEIGHT = 12  # the weight, and the copies that are published and saved
_BYTES_PER_PROCESS = 50e6
_MAX_SPEC_BYTES = 64_000
_MAX_MACHINES = 64  # the ranks may spread a batch over this many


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
            **_policy_settings(old, new),
            "self_play.enabled": (bool(old.self_play), bool(new.self_play)),
            "algorithm.type": (state.algorithm["type"], job.algorithm.type),
        }
        optimizers = (state.algorithm["optimizer"], job.algorithm.optimizer)
        if "muon" in optimizers:  # Muon's state differs from Adam's
            fixed["algorithm.optimizer"] = optimizers
        fixed["the agent's plan"] = (old.plan.name, new.plan.name)
        if not old.plan.is_on_policy:  # what was trained on, or is in the buffer, has this length
            fixed["actor.unroll"] = (old.actor.unroll, new.actor.unroll)
            fixed["actor.burn_in"] = (old.actor.burn_in, new.actor.burn_in)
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
    """Raises unless a run with the spec `new` can start from the last policy in `folder`."""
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
    if then != now and not _may_be_renamed("algorithm.type", then, now):
        raise ConfigError(
            f"The {then} policy of {folder} cannot stand in for this run's {now} policy. "
            "Change algorithm.type, or start_from."
        )
    _check_same(folder, _policy_settings(old, new), "started from", "remove start_from")


def _policy_settings(old: RunSpec, new: RunSpec) -> dict[str, tuple[Any, Any]]:
    """Returns the old and new value of each setting that a trained policy depends on."""
    keys = new.network.shaping() | old.network.shaping()
    fixed = {f"network.{k}": (getattr(old.network, k), getattr(new.network, k)) for k in keys}
    then, now = ({k: sorted(g.agents) for k, g in s.spaces.policies.items()} for s in (old, new))
    frames = (old.env.frame_stack, new.env.frame_stack)
    return {"env.frame_stack": frames, "policies": (then, now), **fixed}


def _check_same(
    folder: Path, fixed: Mapping[str, tuple[Any, Any]], verb: str, alternative: str
) -> None:
    for setting, values in fixed.items():
        then, now = map(mask, values)  # a password may change, or be known only to one side
        if then != now and not _may_be_renamed(setting, then, now):
            raise ConfigError(
                f"{folder} was trained with {setting} = {then!r}, so it cannot be {verb} with "
                f"{now!r}. Change it back, or {alternative}."
            )


def _may_be_renamed(setting: str, then: Any, now: Any) -> bool:
    """Returns whether two names may stand for the same code of the user's.

    An object from Python may come back under any name, and a class or an id may move to another
    module. The spaces, and the shapes of the weights, must still agree.
    """
    if setting == "env.id":
        names = [name.removeprefix(f"{GAMES}:") for name in (then, now)]
        if any(name.partition(":")[0] in FAMILIES for name in names):
            return False
    elif setting in ("network.type", "algorithm.type"):
        names = [then, now]
        if not all(map(is_import_path, names)):
            return False
    else:
        return False
    return any(map(is_given, names)) or len({name.rpartition(":")[2] for name in names}) == 1


def check_sizes(experiment: Experiment, spec: RunSpec) -> None:
    for name, own in spec.policies.items():
        _check_policy_memory(experiment, own, spec.spaces.rows_in_a_copy(name))
    if len(spec.to_metadata(finished=False)[RUN_SPEC]) > _MAX_SPEC_BYTES:
        raise ConfigError(
            f"The spaces, the agents' names and env.args must compress to {_MAX_SPEC_BYTES:,} "
            "bytes, to travel with the weights. Shorten them, or have the environment read a file."
        )


def _check_policy_memory(experiment: Experiment, spec: RunSpec, agents: int) -> None:
    network = spec.network
    trajectory_bytes = sum(
        (field.rows or 0) * math.prod(field.shape) * np.dtype(field.dtype).itemsize
        for field in trajectory_fields(spec, experiment.algorithm.extras(spec.spaces)).values()
    )
    trajectories = experiment.algorithm.batch_steps // spec.actor.unroll
    weights = {
        "network.hidden": network.dense_weights,
        "network.width": 9 * (32 * network.width) ** 2,
        "network.memory_size": 3 * network.state_size * network.memory_size // 2,
    }
    for setting, count in weights.items():
        _check_memory("The network", count * _BYTES_PER_WEIGHT, setting)
    copies = "env.max_simulators" if spec.env.is_remote else "actor.envs"
    unroll_bytes = trajectory_bytes * spec.copies * agents
    _check_memory("An actor's unroll", unroll_bytes, f"{copies} or actor.unroll")
    _check_memory(
        "A batch", trajectory_bytes * trajectories / _MAX_MACHINES, "algorithm.batch_steps"
    )


def check_processes(experiment: Experiment) -> None:
    """Raises unless this machine has the memory to start all of the run's processes."""
    actor = experiment.actor
    workers = min(actor.processes(experiment.env), actor.envs)
    count = experiment.learner.count + actor.count * (1 + workers)
    settings = "actor.count, learner.count or env.processes"
    _check_memory(f"Starting {count:,} processes", count * _BYTES_PER_PROCESS, settings)


def _check_memory(what: str, size: float, setting: str) -> None:
    if size > (memory := usable_memory()):
        raise ConfigError(
            f"{what} needs over {format_bytes(size)}, and this machine has "
            f"{format_bytes(memory)}. Lower {setting}."
        )
