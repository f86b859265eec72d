"""Turns an episode, as Minari gives it, into the arrays of `Spaces`, and refuses a damaged one."""

import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import CorruptError
from ..core.spaces import Layout, mask_name
from ..envs.conversion import Conversion
from ..envs.layout import heads_of
from ..envs.masks import MASK_KEY
from ..envs.vector import Array, Arrays

log = logging.getLogger(__name__)

_ROUNDING = 1e-5  # of a continuous action at a bound, as a share of its range


class Episode(NamedTuple):
    observations: Arrays
    """With the masks. One row more than there are steps."""
    actions: Arrays
    rewards: Array
    terminated: Array
    truncated: Array
    """The last step is one or the other, and no other step is either."""


def to_episode(raw: dict[str, Any], conversion: Conversion) -> Episode:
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
    if (early := (terminated | truncated)[:-1]).any():
        raise CorruptError(f"It ends at step {early.argmax()}, but has {steps} steps.")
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
    """The inverse of `Conversion.batched_actions`."""
    if layout.children:
        for child in layout.children:
            yield from _heads(batch[child.key], child, f"{name}.{child.key}")
        return
    values = _finite(name, batch).reshape(len(batch), -1)
    if layout.type == "MultiBinary":
        yield name, _bits(name, values)
    elif layout.type == "Box":
        low, high = np.array(layout.low), np.array(layout.high)
        slack = _ROUNDING * (high - low)
        if ((values < low - slack) | (values > high + slack)).any():
            _warn_of_clipping(name)
        scaled = (2 * values.astype(np.float64) - high - low) / np.where(high > low, high - low, 1)
        yield name, scaled.clip(-1, 1).astype(np.float32)
    else:
        choices = values - np.array(layout.starts)
        _check_inside(name, values, (choices >= 0) & (choices < layout.sizes) & (choices % 1 == 0))
        for (head, _), column in zip(heads_of(layout, name), choices.T, strict=True):
            yield head, column.astype(np.int64)


@functools.cache
def _warn_of_clipping(name: str) -> None:
    log.warning(
        "The dataset's %r goes beyond its bounds. It is clipped, as an environment would clip it.",
        name,
        extra={"once": f"clipped {name}"},
    )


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
