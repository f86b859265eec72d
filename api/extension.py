"""Works out the settings with which a run that has ended goes on learning."""

import math
from typing import Any

from ..core.settings import Raw
from ..experiment.config import Experiment
from ..runs.checkpoints import CheckpointState


def settings_for_more(stored: Experiment, state: CheckpointState, steps: int) -> Raw:
    """Returns the changes, by dotted key, that make a resumed run train for `steps` more."""
    done = state.counters.steps
    total = done + steps
    changes: Raw = {"steps": total, "updates": None, "target_return": None}
    changes |= {"eval.target_return": None, "eval.patience": None}
    limits = [stored.steps]
    if stored.updates and not state.spec.plan.is_replayed:
        limits.append(stored.updates * state.algorithm["batch_steps"])
    if stored.dataset and (size := state.spec.dataset):
        epoch_steps = size.steps * (1 - size.held_out / size.episodes)
        limits.append(math.ceil((stored.dataset.epochs or 0) * epoch_steps))
        changes["dataset.epochs"] = math.ceil(total / epoch_steps) + 1
    horizon = min(filter(None, limits), default=total)
    for name, value in state.algorithm.items():
        if isinstance(value, dict) and value.keys() >= {"start", "end"}:
            changes[f"algorithm.{name}"] = value | _rescheduled(name, value, horizon, done, total)
    return changes


def _rescheduled(name: str, schedule: Raw, horizon: int, done: int, total: int) -> dict[str, Any]:
    """Returns the changes to a schedule, whose default length was the run's earlier `horizon`.

    A learning rate or a clip range that was to fade out with the run would leave the new steps
    nothing to learn with, so it runs again over them. Any other schedule keeps its course:
    stretched over the longer run, exploration would jump back up.
    """
    ends_at = schedule.get("steps") or horizon
    sets_step_size = "learning_rate" in name or name == "clip"
    fades_out = schedule["end"] == 0 or not schedule.get("steps")
    if sets_step_size and fades_out and ends_at < total:
        return {"after": done, "steps": None}
    return {"steps": ends_at}
