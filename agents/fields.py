"""The fields of a trajectory of T steps, time first, with a stack of K frames.

observation...        K + T   K - 1 earlier frames, one for each step, and the next one
mask...               1 + T
action..., log_prob   T       as the actor chose them
policy_version        T       of the weights that chose
reward                T       raw
terminated, truncated T
discounted_return     T       a running sum, from which the learner scales rewards
final_observation...  one frame for each episode that ended: its last observation
episode_return        one for each episode that ended
memory                1       its state before the first step, if the network has one
value, next_value     T       if the spec asks: of each step, and of what it bootstraps from
run, stage            1       the spec's tag and stage
actor                 the actor's name in UTF-8, then a line of JSON for each episode that ended
final_mask...         in a buffer: one for each episode that ended
piece                 1       from a dataset: a `Piece`
place                 1       in lockstep: the batches that its actor sent before, and its row
...                   T       the extras that the agent's config names
"""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..core.codec import Array
from ..core.errors import ConfigError
from .config import Extra
from .spec import RunSpec

_RESERVED = ("key", "frequency", "has_final")
"""The learner adds these to the trajectories that it draws."""

_MOST_EPISODES = 100
"""Of one message. The learner's means cover no more."""

OPPONENT = "opponent"
POOL_SCORE = "pool_score"
"""The metrics of a game against the pool: the member's number, and 1, 0.5 or 0 for the learner."""


class FieldSpec(NamedTuple):
    dtype: str
    rows: int | None
    """None where it varies."""
    shape: tuple[int, ...] = ()


class Piece(NamedTuple):
    """Which part of a dataset a trajectory is."""

    order: int
    """Counts the episodes that the learner has asked for, over all epochs."""
    place: int
    pieces: int
    """Of the whole episode, which is how its end is marked."""
    steps: int
    """The rest is padding. 0 stands for an episode that is damaged."""


def final_name(part: str) -> str:
    return f"final_{part}"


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
    if spec.sends_values:
        fields["value"] = fields["next_value"] = FieldSpec("float32", length)
    if spec.dataset:
        fields["piece"] = FieldSpec("int64", 1, (len(Piece._fields),))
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
    """Its return."""
    metrics: Mapping[str, float] = {}
    """`episode_length`, and `info/NAME`."""


def _pack_metrics(episodes: Sequence[EndedEpisode]) -> Array:
    """Returns a line of JSON for each episode, to be appended to another field.

    They cannot have a field of their own: a table that is restored from a stored snapshot takes
    only trajectories with the fields that it had.
    """
    text = "".join(f"\n{json.dumps(each.metrics)}" for each in episodes[-_MOST_EPISODES:])
    return np.frombuffer(text.encode(), np.uint8)


def unpack_episodes(stage: int, returns: Array, packed: Array) -> list[EndedEpisode]:
    """The metrics are those of the last of `returns`."""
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
    packed = report["steps"][1:].astype(np.uint8)
    episodes = unpack_episodes(int(report["stage"][0]), report["episode_return"], packed)
    return int(report["steps"][0]), episodes
