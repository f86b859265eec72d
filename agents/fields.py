"""A trajectory of T steps, with a stack of K frames, has these fields. Time is the first axis.

field                 rows    content
observation...        K + T   K - 1 earlier frames, one for each step, and the next one
mask...               1 + T
action..., log_prob   T       as the actor chose them. A buffer gets the action that was applied
policy_version        T       the version of the weights that chose the action
reward                T       unscaled
terminated, truncated T
discounted_return     T       a running sum, from which the learner scales rewards
final_observation...  varies  the last frame of each episode that ended
final_mask...         varies  the last mask of each episode that ended, in a buffer only
episode_return        varies  the return of each episode that ended
memory                1       the recurrent state before the first step, if there is one
burn_in_observation...        K - 1 + `actor.burn_in` rows: the frames of the steps that came before
burn_in_steps         1       how many of those steps are real. They come first, and zeros follow
burn_in_memory        1       the recurrent state before them
value, next_value     T       the step's value and its bootstrap value, with `spec.sends_values`
run, stage            1       the spec's tag and stage
actor                 varies  the actor's name in UTF-8, then a JSON line for each ended episode
piece                 1       a `Piece`, from a dataset only
place                 1       the number of batches its actor sent before and its row, in lockstep
overridden            T       true where an outside simulator applied another action, with `remote`
later_goals           8       goals that the last step's episode achieved later, with `hindsight`
later_steps           1       the number of steps that those were drawn from
...                   T       the extras that the agent's config names
"""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.spaces import ACHIEVED_GOAL
from .config import Extra
from .spec import RunSpec

_RESERVED = ("key", "frequency", "has_final", "demonstrated")
"""The learner adds these fields to the trajectories that it samples."""

LARGEST_SCALE_DISCOUNT = 0.99
"""`discounted_return` has at most this discount, as in the published Procgen baseline.

A longer sum would shrink rewards, and the value loss.
"""
_LATER_GOALS = 8

MAX_EPISODES = 100
"""A message holds metrics for at most this many episodes. The learner averages no more."""

OPPONENT = "opponent"
POOL_SCORE = "pool_score"
"""A game against the pool reports the opponent's number, and the learner's score: 1, 0.5 or 0."""
EVALUATION = "evaluation"
"""An episode has this metric if an outside simulator played it only to score the policy."""


class FieldSpec(NamedTuple):
    dtype: str
    rows: int | None
    """The number of rows is None if it varies between trajectories."""
    shape: tuple[int, ...] = ()


class Piece(NamedTuple):
    """A piece says which part of which episode of a dataset a trajectory holds."""

    order: int
    """The order counts the episodes that the learner has requested, over all epochs."""
    place: int
    """The place is this piece's index in its episode."""
    pieces: int
    """The whole episode has this many pieces, which tells the learner when it is complete.

    For a damaged episode, this is the number of steps that are lost.
    """
    steps: int
    """This many steps are real, and the rest is padding. 0 marks a damaged episode."""


def final_name(part: str) -> str:
    return f"final_{part}"


def burn_in_name(name: str) -> str:
    return f"burn_in_{name}"


def burn_in_fields(spec: RunSpec) -> dict[str, FieldSpec]:
    """Returns the fields of the steps that precede a trajectory in its first episode."""
    if not spec.actor.burn_in:
        return {}
    frames = spec.env.frame_stack - 1 + spec.actor.burn_in
    fields = {
        name: FieldSpec(part.dtype, frames, part.shape)
        for name, part in spec.spaces.observations.items()
        if part.kind != "mask"
    }
    fields["steps"] = FieldSpec("int64", 1)
    fields["memory"] = FieldSpec("float32", 1, (spec.network.state_size,))
    return {burn_in_name(name): field for name, field in fields.items()}


def trajectory_fields(spec: RunSpec, extras: Mapping[str, Extra]) -> dict[str, FieldSpec]:
    """Returns a policy's fields. A dataset has no `extras`, since no policy acted."""
    length = spec.actor.unroll
    fields = {}
    for name, part in spec.spaces.observations.items():
        frames = 1 if part.kind == "mask" else spec.env.frame_stack
        fields[name] = FieldSpec(part.dtype, length + frames, part.shape)
        if part.kind != "mask" or spec.plan.is_replayed:
            fields[final_name(name)] = FieldSpec(part.dtype, None, part.shape)
    fields["reward"] = FieldSpec("float32", length)
    for name, head in spec.spaces.actions.items():
        fields[name] = FieldSpec(head.dtype, length, head.shape)
    if size := spec.network.state_size:
        fields["memory"] = FieldSpec("float32", 1, (size,))
        fields |= burn_in_fields(spec)
    if spec.sends_values:
        fields["value"] = fields["next_value"] = FieldSpec("float32", length)
    if spec.dataset:
        fields["piece"] = FieldSpec("int64", 1, (len(Piece._fields),))
    if spec.env.is_remote and not spec.dataset:
        fields["overridden"] = FieldSpec("bool", length)
    if spec.hindsight:
        goal = spec.spaces.observations[ACHIEVED_GOAL]
        fields["later_goals"] = FieldSpec(goal.dtype, _LATER_GOALS, goal.shape)
        fields["later_steps"] = FieldSpec("int64", 1)
    if spec.lockstep:
        fields["place"] = FieldSpec("int64", 1, (2,))
    fields |= {
        "log_prob": FieldSpec("float32", length),
        "policy_version": FieldSpec("int64", length),
        "terminated": FieldSpec("bool", length),
        "truncated": FieldSpec("bool", length),
        "discounted_return": FieldSpec("float32", length),
        "episode_return": FieldSpec("float32", None),
        "run": FieldSpec("int64", 1),
        "stage": FieldSpec("int64", 1),
        "actor": FieldSpec("uint8", None),
    }
    for name, extra in ({} if spec.dataset else extras).items():
        if name in fields or name in _RESERVED:
            raise ConfigError(f"Trajectories already have a field {name!r}. Rename that extra.")
        fields[name] = FieldSpec(extra.dtype, length, extra.shape)
    return fields


class EndedEpisode(NamedTuple):
    stage: int
    total: float
    """The total is the episode's return."""
    metrics: Mapping[str, float] = {}
    """The metrics include `episode_length` and `info/NAME`."""


def _pack_metrics(episodes: Sequence[EndedEpisode]) -> Array:
    """Returns a line of JSON for each episode, to be appended to another field.

    They cannot have a field of their own: a table that is restored from a stored snapshot takes
    only trajectories with the fields that it had.
    """
    text = "".join(f"\n{json.dumps(each.metrics)}" for each in episodes[-MAX_EPISODES:])
    return np.frombuffer(text.encode(), np.uint8)


def unpack_episodes(stage: int, returns: Array, packed: Array) -> list[EndedEpisode]:
    """Pairs returns with their packed metrics, which only the last episodes may have."""
    metrics = [json.loads(line) for line in packed.tobytes().split(b"\n")[1:]]
    metrics = [{}] * (len(returns) - len(metrics)) + metrics
    return [EndedEpisode(stage, *pair) for pair in zip(returns.tolist(), metrics, strict=False)]


def attach_episodes(trajectory: dict[str, Array], episodes: Sequence[EndedEpisode]) -> None:
    """Makes a trajectory carry these episodes' returns and metrics to the learner."""
    trajectory["episode_return"] = np.array([each.total for each in episodes], np.float32)
    trajectory["actor"] = np.concatenate((trajectory["actor"], _pack_metrics(episodes)))


def make_report(spec: RunSpec, steps: int, episodes: Sequence[EndedEpisode]) -> dict[str, Array]:
    """Returns what an actor tells the learner of the trajectories that it has put in a buffer."""
    return {
        "run": np.array([spec.first_version]),
        "stage": np.array([spec.stage]),
        "steps": np.concatenate(([steps], _pack_metrics(episodes))),
        "episode_return": np.array([each.total for each in episodes], np.float32),
    }


def read_report(report: Mapping[str, Array]) -> tuple[int, list[EndedEpisode]]:
    """Returns the number of steps and the episodes in a result of `make_report`."""
    packed = report["steps"][1:].astype(np.uint8)
    episodes = unpack_episodes(int(report["stage"][0]), report["episode_return"], packed)
    return int(report["steps"][0]), episodes
