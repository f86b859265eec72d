"""Whether a run can go on from a checkpoint: its own, or the one that it starts from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..agents.spec import RunSpec
from ..core.credentials import mask
from ..core.errors import ConfigError
from ..core.spaces import Spaces
from ..runs.checkpoints import readable_states
from ..runs.folder import checkpoints_in
from .job import Job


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
        if not old.agent:  # an Algorithm's network follows it
            fixed["algorithm.like"] = (state.algorithm.get("like"), job.algorithm.like)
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
    then, now = (spec.agent_config().policy_kind or spec.agent_type for spec in (old, new))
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
