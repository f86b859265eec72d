"""Defines what every kind of dataset offers, checks its episodes, and cuts them into pieces."""

import abc
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..agents.fields import Piece, final_name, trajectory_fields
from ..agents.spec import RunSpec
from ..core.codec import Array
from ..core.errors import CorruptError
from ..core.spaces import EnvConfig, Layout, Spaces, mask_name
from ..envs.conversion import MASK_KEY, Conversion, split_into_heads
from ..envs.rows import Arrays

ROUNDING = 1e-5
"""A continuous action may pass its bounds by this fraction of its range."""


class Episode(NamedTuple):
    observations: Arrays
    """The observations include the masks, and have one row more than there are steps."""
    actions: Arrays
    rewards: Array
    terminated: Array
    truncated: Array
    """The last step is either terminated or truncated, and no other step is either."""
    has_last_observation: bool = True
    """If this is false, the last observation was not logged, and repeats the one before it."""

    def with_known_end(self) -> "Episode":
        """Returns the episode without a last step that would bootstrap from no real observation."""
        if self.has_last_observation or self.terminated[-1]:
            return self
        return Episode(
            {name: values[:-1] for name, values in self.observations.items()},
            {name: values[:-1] for name, values in self.actions.items()},
            self.rewards[:-1],
            self.terminated[:-1],
            self.truncated[1:],
        )


class DamagedEpisodeError(CorruptError):
    """An episode cannot be used."""

    def __init__(self, reason: str, steps: int) -> None:
        super().__init__(reason)
        self.steps = steps
        """This many steps are lost. For an episode that cannot be read at all, it is the mean."""


class Dataset(abc.ABC):
    """A dataset gives recorded episodes by number. Its memory use does not grow with its size."""

    episodes: int
    steps: int
    has_rewards: bool = True
    env: EnvConfig | None = None
    """The dataset says that a policy should be evaluated in this environment."""
    why_no_env: str = ""
    """This says why the environment that the dataset records cannot be used."""

    @abc.abstractmethod
    def spaces(self, action_masks: bool = True) -> Spaces:
        """Returns the spaces that the data suggests, for a run that has no environment."""

    @abc.abstractmethod
    def check(self, spaces: Spaces) -> None:
        """Raises ConfigError unless the episodes have their meaning in a run with these spaces."""

    @abc.abstractmethod
    def read(self, number: int, spaces: Spaces) -> Episode:
        """Returns an episode, converted for `spaces`, which must have passed `check`.

        Raises:
            DamagedEpisodeError: If this episode cannot be used. Others may still be.
        """


def to_episode(raw: dict[str, Any], conversion: Conversion) -> Episode:
    """Validates and converts an episode in Minari's form. Raises CorruptError for a bad one."""
    spaces = conversion.spaces
    steps = len(raw["rewards"])
    assert spaces.observation_layout
    assert spaces.action_layout
    if not steps:
        raise CorruptError("It has no steps.")
    rewards = _finite("rewards", _shaped("rewards", raw["rewards"], (steps,)).astype(np.float32))
    terminated, truncated = (
        _bits(key, _shaped(key, raw[key], (steps,))) for key in ("terminations", "truncations")
    )
    # The episode went on after any earlier flag, as D4RL's do while they stay at their goal.
    terminated[:-1] = truncated[:-1] = False
    truncated[-1] = not terminated[-1]

    masks = None
    if spaces.mask_source:
        place = "observations" if spaces.mask_source == "observation" else "infos"
        if (masks := (raw[place] or {}).get(MASK_KEY)) is None:
            raise CorruptError(f"Its {place} have no {MASK_KEY!r}.")
        _check_mask_count(masks, steps + 1)
    batch = _checked(raw["observations"], spaces.observation_layout, "observation", steps + 1)
    observations = {
        name: np.ascontiguousarray(_finite(name, values))
        for name, values in conversion.batched_observations(batch, masks).items()
    }
    batch = _checked(raw["actions"], spaces.action_layout, "action", steps)
    actions = dict(_heads(batch, spaces.action_layout, "action"))
    for name, taken in actions.items():
        if (mask := observations.get(mask_name(name))) is not None:
            _check_allowed(name, taken, mask[:-1])
    return Episode(observations, actions, rewards, terminated, truncated)


def _checked(batch: Any, layout: Layout, name: str, rows: int) -> Any:
    if layout.children:
        inner = dict(enumerate(batch) if layout.type == "Tuple" else batch)
        for child in layout.children:
            if child.type == "Text":  # policies do not see it
                continue
            if child.key not in inner:
                raise CorruptError(f"Its '{name}.{child.key}' is missing.")
            inner[child.key] = _checked(inner[child.key], child, f"{name}.{child.key}", rows)
        return inner
    if layout.dtype == "uint8" and len(layout.shape) == 3:
        height, width, channels = layout.shape
        if np.shape(batch) == (rows, height, width * channels):  # see `writing._as_png`
            batch = batch.reshape(rows, *layout.shape)
    return _shaped(name, batch, (rows, *layout.shape))


def _heads(batch: Any, layout: Layout, name: str) -> Iterator[tuple[str, Array]]:
    """Yields each head's name and actions. It raises for those that do not fit."""
    if layout.children:
        for child in layout.children:
            yield from _heads(batch[child.key], child, f"{name}.{child.key}")
        return
    values = _finite(name, batch).reshape(len(batch), -1)
    if layout.type == "MultiBinary":
        values = _bits(name, values)
    elif layout.type != "Box":
        choices = values - np.array(layout.starts)
        _check_inside(name, values, (choices >= 0) & (choices < layout.sizes) & (choices % 1 == 0))
    yield from split_into_heads(values, layout, name).items()


def _shaped(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    array = np.asarray(values)
    if array.shape != shape:
        raise CorruptError(f"Its {name!r} has shape {array.shape}, but should have {shape}.")
    if array.dtype.kind not in "biuf":
        raise CorruptError(f"Its {name!r} holds {array.dtype.name} values, not numbers.")
    return array


def _finite(name: str, values: Array) -> Array:
    if values.dtype.kind == "f":
        _check_inside(name, values, np.isfinite(values), "is not finite")
    return values


def _bits(name: str, values: Array) -> Array:
    _check_inside(name, values, (values == 0) | (values == 1))
    return values.astype(np.bool_)


def _check_mask_count(masks: Any, rows: int) -> None:
    if isinstance(masks, dict | tuple):
        for inner in masks.values() if isinstance(masks, dict) else masks:
            _check_mask_count(inner, rows)
    elif len(masks) != rows:
        raise CorruptError(f"It has {len(masks)} masks, but should have {rows}.")


def _check_allowed(name: str, taken: Array, mask: Array) -> None:
    if taken.dtype == np.bool_:
        allowed = mask | ~taken
    else:  # to the policy, a mask that allows nothing allows everything
        allowed = mask[np.arange(len(taken)), taken] | ~mask.any(axis=1)
    _check_inside(name, taken, allowed, "its mask forbids")


def _check_inside(
    name: str, values: Array, good: Array, problem: str = "is outside its space"
) -> None:
    if not good.all():
        place = tuple(np.argwhere(~good)[0])
        raise CorruptError(
            f"At step {place[0]}, its {name!r} holds {values[place]}, which {problem}."
        )


def _empty_trajectory(spec: RunSpec, piece: Piece, feeder: str) -> Arrays:
    fields = {
        name: np.zeros((field.rows or 0, *field.shape), field.dtype)
        for name, field in trajectory_fields(spec, {}).items()
    }
    fields["run"][0] = spec.tag
    fields["piece"][0] = piece
    return fields | {"actor": np.frombuffer(feeder.encode(), np.uint8)}


def damage_marker(spec: RunSpec, order: int, lost_steps: int, feeder: str) -> Arrays:
    """Returns the empty trajectory that tells the learner that an episode is damaged."""
    return _empty_trajectory(spec, Piece(order, 0, lost_steps, 0), feeder)


def cut(episode: Episode, spec: RunSpec, order: int, feeder: str) -> Iterator[Arrays]:
    """Yields an episode as trajectories of `actor.unroll` steps, and pads the last one."""
    length = spec.actor.unroll
    total = len(episode.rewards)
    ends = {"terminated": episode.terminated, "truncated": episode.truncated}
    by_step = {**episode.actions, "reward": episode.rewards, **ends}
    for place, start in enumerate(range(0, total, length)):
        steps = min(length, total - start)
        fields = _empty_trajectory(
            spec, Piece(order, place, math.ceil(total / length), steps), feeder
        )
        for name, values in by_step.items():
            fields[name][:steps] = values[start : start + steps]
        for name, frames in episode.observations.items():
            # Before its start, an episode's first frame fills the stack.
            times = np.arange(start + length + 1 - len(fields[name]), start + length + 1)
            fields[name] = frames[times.clip(0, total)]
            if final_name(name) in fields and (fields["truncated"] | fields["terminated"]).any():
                fields[final_name(name)] = frames[-1:]
        yield fields
