"""Cuts an episode into trajectories, as an actor would have sent it. See `agents.fields`."""

import math
from collections.abc import Iterator

import numpy as np

from ..agents.fields import Piece, final_name, trajectory_fields
from ..agents.spec import RunSpec
from ..envs.vector import Arrays
from .episode import Episode


def _blank(spec: RunSpec, piece: Piece, feeder: str) -> Arrays:
    fields = {
        name: np.zeros((field.rows or 0, *field.shape), field.dtype)
        for name, field in trajectory_fields(spec).items()
    }
    fields["run"][0] = spec.tag
    fields["piece"][0] = piece
    return fields | {"actor": np.frombuffer(feeder.encode(), np.uint8)}


def mark_of_damage(spec: RunSpec, order: int, feeder: str) -> Arrays:
    return _blank(spec, Piece(order, 0, 1, 0), feeder)


def cut(episode: Episode, spec: RunSpec, order: int, feeder: str) -> Iterator[Arrays]:
    length = spec.actor.unroll
    total = len(episode.rewards)
    ends = {"terminated": episode.terminated, "truncated": episode.truncated}
    by_step = {**episode.actions, "reward": episode.rewards, **ends}
    for place, start in enumerate(range(0, total, length)):
        steps = min(length, total - start)
        fields = _blank(spec, Piece(order, place, math.ceil(total / length), steps), feeder)
        for name, values in by_step.items():
            fields[name][:steps] = values[start : start + steps]
        for name, frames in episode.observations.items():
            # Before its start, an episode's first frame fills the stack.
            times = np.arange(start + length + 1 - len(fields[name]), start + length + 1)
            fields[name] = frames[times.clip(0, total)]
            if final_name(name) in fields and fields["truncated"].any():
                fields[final_name(name)] = frames[-1:]
        yield fields
