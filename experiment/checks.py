"""Refuses a run that cannot continue from its checkpoint, or that needs too much memory."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..agents.config import ActorCriticConfig
from ..agents.fields import trajectory_fields
from ..agents.registry import BUILT_IN
from ..agents.spec import RunSpec
from ..core.credentials import mask
from ..core.errors import ConfigError, format_bytes
from ..core.imports import is_import_path
from ..core.machine import usable_memory
from ..core.objects import is_given
from ..core.protocol import RUN_SPEC
from ..core.settings import Raw
from ..core.spaces import NO_ENV, Layout, Spaces
from ..envs.layout import holds_integers, leaves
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
            "hindsight.enabled": (bool(old.hindsight), bool(new.hindsight)),
            "algorithm.type": (state.algorithm["type"], job.algorithm.type),
            "algorithm.base": (old.agent.get("base"), new.agent.get("base")),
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
    if found := difference_for_policy(old.spaces, new.spaces):
        advice = "Change `env` or start_from."
        if old.env.id == NO_ENV:
            advice = "It took them from its data: clone again, with this run's `env`."
        raise ConfigError(f"{folder} was trained on other spaces: {found}. {advice}")
    then, now = _policy_kind(old.agent_type), _policy_kind(new.agent_type)
    fixed = _policy_settings(old, new)
    if new.agent.get("base") not in (None, old.agent.get("base")):  # it keeps its own layers
        shared = ("env.frame_stack", "network.type", "network.args", "network.critic_only")
        fixed = {setting: fixed[setting] for setting in shared}
    else:
        if then != now and not _may_be_renamed("algorithm.type", then, now):
            raise ConfigError(
                f"The {then} policy of {folder} cannot stand in for this run's {now} policy. "
                "Change algorithm.type, or start_from."
            )
        if now != ActorCriticConfig.policy_kind and _bounds(old.spaces) != _bounds(new.spaces):
            raise ConfigError(
                f"{folder} was trained with other bounds on its actions, to which a {now} policy "
                "cannot be adapted. Give the environment those bounds, or remove start_from."
            )
    _check_same(folder, fixed, "started from", "remove start_from")


def difference_for_policy(old: Spaces, new: Spaces) -> str:
    """Describes a change of spaces that a trained policy cannot follow, or returns "".

    The bounds of a Box may change, but not the number from which choices are counted.
    """

    def essential(spaces: Spaces) -> Spaces:
        layouts = {"observation": spaces.observation_layout, "action": spaces.action_layout}
        counted = {
            f"{name}_layout": Layout(type="Discrete", starts=starts)
            for name, layout in layouts.items()
            if layout and any(starts := sum((x.layout.starts for x in leaves(layout, name)), ()))
        }
        return Spaces(observations=spaces.observations, actions=spaces.actions).model_copy(
            update=counted
        )

    return old.map(essential).difference(new.map(essential), "there", "here")


def base_for(old: RunSpec, agent: str, spaces: Spaces) -> Raw | None:
    """Returns `algorithm.base` for an agent that has that setting, and starts from `old`.

    The earlier policy becomes the base, unless its weights can simply be taken over.
    """
    then, now = _policy_kind(old.agent_type), _policy_kind(agent)
    is_same_kind = then == now or _may_be_renamed("algorithm.type", then, now)
    if is_same_kind and _bounds(old.spaces) == _bounds(spaces):
        return old.agent.get("base")
    is_built_in = old.agent_type in BUILT_IN
    is_known = is_built_in or then == ActorCriticConfig.policy_kind
    if not (is_known and old.spaces.action_layout) or old.network.state_size:
        return None
    # Only a built-in agent is named, so that no process must import another module for the base.
    algorithm = old.agent if is_built_in else {"type": old.agent.get("like") or "ppo"}
    return {
        "algorithm": algorithm,
        "network": old.network.model_dump(mode="json"),
        "actions": old.spaces.action_layout.model_dump(mode="json"),
    }


def _policy_kind(agent: str) -> str:
    return config_class(agent).policy_kind or agent


def _bounds(spaces: Spaces) -> list[tuple[Any, ...]]:
    layouts = filter(None, (own.action_layout for own in spaces.each))
    boxes = (leaf for layout in layouts for _, _, leaf in leaves(layout, "action"))
    return [(box.low, box.high, holds_integers(box)) for box in boxes if box.type == "Box"]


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
    if spec.hindsight:
        held_bytes = unroll_bytes * spec.hindsight.horizon / spec.actor.unroll
        _check_memory("Waiting for later goals", held_bytes, "hindsight.horizon or actor.envs")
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
