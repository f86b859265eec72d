"""Converts between an environment's own values and the named arrays of `Spaces`."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.spaces import Layout, Part, Spaces, mask_name
from .arrays import is_tensor, map_leaves, row_of, to_numpy, without_copying
from .failures import MismatchError
from .layout import (
    ActionRange,
    Leaf,
    heads_of,
    holds_integers,
    is_channels_first,
    leaves,
    maskable_heads,
)
from .rows import Arrays, select

MASK_KEY = "action_mask"
FINAL_KEYS = ("final_obs", "final_observation")
"""An environment that resets itself in the step that ends an episode uses one of these keys."""

MAX_INFO_NAMES = 64
_MAX_INFO_DEPTH = 4
_MAX_NAME_LENGTH = 100

Numbers = dict[str, float]


class MaskReader:
    """This reader converts an environment's flat or nested action masks to one for each head."""

    def __init__(self, layout: Layout, name: str = "action") -> None:
        self._name = name
        self._type = layout.type
        self._inner = {c.key: MaskReader(c, f"{name}.{c.key}") for c in layout.children}
        heads = maskable_heads(layout)
        self._sizes = {mask_name(n): head.size for n, head in heads.items()}
        self._choices = [mask_name(n) for n, head in heads.items() if head.kind == "choice"]
        self._width = sum(self._sizes.values())

    def by_head(self, masks: Iterable[Any]) -> Arrays:
        if isinstance(masks, np.ndarray) and masks.shape[1:] == (self._width,):
            rows = masks.astype(np.bool_)
        else:
            rows = np.stack([self.flatten(mask) for mask in masks])
        ends = np.cumsum(list(self._sizes.values()))
        by_head = dict(zip(self._sizes, np.split(rows, ends[:-1], axis=1), strict=True))
        for name in self._choices:  # a choice is required, so an all-false mask allows all
            by_head[name] |= ~by_head[name].any(1, keepdims=True)
        return by_head

    def flatten(self, mask: Any) -> Array:
        if mask is None or not self._width:
            return np.ones(self._width, np.bool_)
        if self._type == "Tuple" and _is_nested(mask) and len(mask) == len(self._inner):
            mask = dict(enumerate(mask))
        if isinstance(mask, Mapping):
            for key in mask.keys() - self._inner.keys():
                raise MismatchError(f"The action mask has {key!r}, which {self._name!r} lacks.")
            return np.concatenate([inner.flatten(mask.get(k)) for k, inner in self._inner.items()])
        flat = _joined(mask)
        if len(flat) != self._width:
            raise MismatchError(
                f"The action mask for {self._name!r} has {len(flat)} entries, but needs "
                f"{self._width}: one for each choice and each bit."
            )
        return flat


def _is_nested(mask: Any) -> bool:
    return isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))


def _joined(mask: Any) -> Array:
    if _is_nested(mask):  # MultiDiscrete's entries may differ in size
        return np.concatenate([_joined(inner) for inner in mask])
    return to_numpy(mask).astype(np.bool_).ravel()


class Conversion:
    def __init__(self, spaces: Spaces, blank: Collection[str] = ()) -> None:
        """Prepares the conversion. The parts in `blank` are not read, and come as zeros."""
        if not spaces.observation_layout or not spaces.action_layout:
            raise ValueError("These spaces did not come from an environment.")
        self.spaces = spaces
        self._parts = [
            _PartReader(leaf, spaces.observations[leaf.name])
            for leaf in leaves(spaces.observation_layout, "observation")
        ]
        self._blank = blank
        self._masks = MaskReader(spaces.action_layout)
        self.batched_actions = _action_writer(spaces.action_layout, "action")
        """This function converts actions to the form that a vector environment takes."""

    def observation(self, raw: Any, mask: Any = None) -> Arrays:
        """Converts one observation to a batch of one. `mask` comes from `info` or from a method."""
        return self.observations([raw], [mask])

    def observations(self, raws: Sequence[Any], masks: Sequence[Any]) -> Arrays:
        """Converts one observation for each row. The arrays are copies."""
        arrays = {part.name: self._read(part, raws) for part in self._parts}
        if self.spaces.mask_source == "observation":
            masks = [raw.get(MASK_KEY) for raw in raws]
        return arrays | self._masks.by_head(masks) if self.spaces.mask_source else arrays

    def last_observations(
        self, ids: Sequence[int], raws: Sequence[Any], masks: Sequence[Any], is_terminal: bool
    ) -> dict[int, Arrays]:
        """Converts the last observations of episodes, and returns them by id.

        Nothing is bootstrapped from a terminal one, so environments may put anything there. Those
        that do not fit the space, or are not finite, are left out.
        """
        try:
            arrays = self.observations(raws, masks)
        except (MismatchError, AttributeError, FloatingPointError):
            if is_terminal:
                return {}
            raise
        by_id = {row: select(arrays, index) for index, row in enumerate(ids)}
        if is_terminal and not _is_finite(arrays):
            return {row: own for row, own in by_id.items() if _is_finite(own)}
        return by_id

    def _read(self, reader: "_PartReader", raws: Sequence[Any]) -> Array:
        if reader.name in self._blank:
            part = self.spaces.observations[reader.name]
            return np.zeros((len(raws), *part.shape), part.dtype)
        return reader.convert(reader.gather(raws))

    def batched_observations(
        self, batch: Any, masks: Any = None, keeps_tensors: bool = False
    ) -> Arrays:
        """Converts a vector environment's observations. The arrays may be views of them.

        With `keeps_tensors`, vectors and images that come as tensors stay on their device.
        """
        arrays = {
            part.name: part.convert_keeping_tensors(part.find(batch))
            if keeps_tensors
            else part.convert(to_numpy(part.find(batch)))
            for part in self._parts
        }
        if self.spaces.mask_source:
            masks = batch[MASK_KEY] if self.spaces.mask_source == "observation" else masks
            count = len(arrays[self._parts[0].name])
            masks = map_leaves(_masks_on_host, [None] * count if masks is None else masks)
            if isinstance(masks, dict | tuple):
                masks = [row_of(masks, i) for i in range(count)]
            arrays |= self._masks.by_head(masks)
        return arrays

    def actions(self, arrays: Arrays) -> Sequence[Any]:
        """Returns an action of the environment's own space for each row."""
        batch = self.batched_actions(arrays)
        if isinstance(batch, np.ndarray):
            return list(batch)
        return [row_of(batch, i) for i in range(len(arrays[next(iter(self.spaces.actions))]))]

    def heads(self, action: Any) -> Arrays:
        """Converts one action that fits its space back to what a policy would have chosen."""
        assert self.spaces.action_layout
        by_head: Arrays = {}
        for leaf in leaves(self.spaces.action_layout, "action"):
            values = np.reshape(functools.reduce(operator.getitem, leaf.path, action), (1, -1))
            by_head |= select(split_into_heads(values, leaf.layout, leaf.name), 0)
        return by_head


def split_into_heads(values: Array, leaf: Layout, name: str) -> Arrays:
    """Returns the heads for a leaf's actions, (N, size). It undoes `Conversion.batched_actions`."""
    if leaf.type == "MultiBinary":
        return {name: values.astype(np.bool_)}
    if leaf.type == "Box":
        origin, scale, low, high = ActionRange.of(leaf)
        scaled = (values.astype(np.float64).clip(low, high) - origin) / np.where(scale, scale, 1)
        return {name: scaled.astype(np.float32)}
    choices = (values - np.array(leaf.starts)).astype(np.int64)
    return dict(zip(dict(heads_of(leaf, name)), choices.T, strict=True))


def _masks_on_host(masks: Any) -> Any:
    return masks if isinstance(masks, list) else to_numpy(masks)


def _is_finite(arrays: Arrays) -> bool:
    return all(array.dtype.kind != "f" or np.isfinite(array).all() for array in arrays.values())


class _PartReader:
    def __init__(self, leaf: Leaf, part: Part) -> None:
        self.name = leaf.name
        self._path = leaf.path
        self._shape = leaf.layout.shape
        self._part = part
        self._starts = np.array(leaf.layout.starts)
        self._sizes = np.array(leaf.layout.sizes)
        if part.kind == "grid" and part.span:
            self._starts = np.full(part.shape[-1], part.span[0], np.int64)
            self._sizes = int(part.span[1]) + 1 - self._starts

    def find(self, raw: Any) -> Any:
        try:
            return functools.reduce(operator.getitem, self._path, raw)
        except (LookupError, TypeError):
            raise self._mismatch("is missing, though it is in the observation space") from None

    def gather(self, raws: Sequence[Any]) -> Array:
        values = [self.find(raw) for raw in raws] if self._path else raws
        try:
            return np.array([*map(to_numpy, values)] if is_tensor(values[0]) else values)
        except ValueError:
            raise self._mismatch(f"varies in shape, but its space has {self._shape}") from None

    def convert_keeping_tensors(self, batch: Any) -> Any:
        """Converts a batch on its own device, unless its values must be checked on the host."""
        batch = without_copying(batch)
        part = self._part
        is_plain = part.kind == "vector" or (
            part.kind == "image" and str(batch.dtype) == f"torch.{part.dtype}"
        )
        if not (is_tensor(batch) and is_plain and batch.shape[1:] == self._shape):
            return self.convert(to_numpy(batch))
        if part.kind == "vector":
            batch = batch.float()
        elif is_channels_first(self._shape):
            batch = batch.permute(0, 2, 3, 1)
        return batch.reshape(len(batch), *part.shape)

    def convert(self, batch: Array) -> Array:
        kind = self._part.kind
        if batch.shape[1:] != self._shape:
            raise self._mismatch(f"has shape {batch.shape[1:]}, but its space has {self._shape}")
        if batch.dtype.kind not in ("biu" if self._part.dtype == "uint8" else "biuf"):
            raise self._mismatch(f"holds {batch.dtype.name} values, which its space does not")
        if (
            kind == "image"
            and self._part.dtype == "uint8"
            and batch.dtype != np.uint8
            and (batch != batch.astype(np.uint8)).any()
        ):
            raise self._mismatch("holds values outside 0 to 255, which its space does not")
        if kind in ("image", "grid") and is_channels_first(self._shape, kind):
            batch = batch.transpose(0, 2, 3, 1)
        batch = batch.reshape(len(batch), *self._part.shape)
        if kind in ("categories", "grid"):
            batch = self._from_zero(batch)
        return batch.astype(self._part.dtype, copy=False)

    def _from_zero(self, batch: Array) -> Array:
        shifted: Array = batch - self._starts
        valid = (shifted >= 0) & (shifted < self._sizes) & (shifted % 1 == 0)
        if not valid.all():
            place = tuple(np.argwhere(~valid)[0])
            first = self._starts[place[-1]]
            size = self._sizes[place[-1]]
            raise self._mismatch(
                f"holds {batch[place]}, but its space has {first} to {first + size - 1}"
            )
        return shifted

    def _mismatch(self, problem: str) -> MismatchError:
        return MismatchError(f"The array {self.name!r} {problem}.")


def _action_writer(layout: Layout, name: str) -> Callable[[Arrays], Any]:
    """Returns a function that converts actions, with all that it needs worked out in advance."""
    inner = {child.key: _action_writer(child, f"{name}.{child.key}") for child in layout.children}
    heads = [head for head, _ in heads_of(layout, name)]
    starts = np.array(layout.starts)
    origin, scale, low, high = ActionRange.of(layout)

    def shaped(values: Array) -> Array:
        return values.astype(layout.dtype).reshape(len(values), *layout.shape)

    match layout.type:
        case "Dict":
            return lambda arrays: {key: write(arrays) for key, write in inner.items()}
        case "Tuple":
            return lambda arrays: tuple(write(arrays) for write in inner.values())
        case "Discrete":
            return lambda arrays: shaped(arrays[name] + starts)
        case "MultiDiscrete":
            return lambda arrays: shaped(np.stack([arrays[h] for h in heads], axis=1) + starts)
        case "MultiBinary":
            return lambda arrays: shaped(arrays[name])
        case _ if holds_integers(layout):
            return lambda arrays: shaped(np.clip(np.rint(origin + scale * arrays[name]), low, high))
        case _:
            return lambda arrays: shaped(np.clip(origin + scale * arrays[name], low, high))


def first_image(spaces: Spaces) -> str:
    """Returns the name of the observation that stands in where an environment cannot render."""
    if not spaces.images:
        raise ConfigError(
            "The environment cannot be rendered: it has no 'rgb_array' mode for a single copy, "
            "and no image among its observations."
        )
    return next(iter(spaces.images))


def image_of(observations: Arrays, spaces: Spaces) -> Array:
    """Returns the first row's first image as RGB. Without 3 channels, it shows the last as grey."""
    name = first_image(spaces)
    image = to_numpy(observations[name][0])
    if span := spaces.observations[name].span:
        image = np.interp(image, span, (0, 255)).astype(np.uint8)
    return image.copy() if image.shape[-1] == 3 else np.repeat(image[..., -1:], 3, axis=-1)


def final_observation(info: Any) -> Any:
    """Returns the last observation that an environment has put in `info`, or None."""
    keys = FINAL_KEYS if isinstance(info, Mapping) else ()
    return next((info[key] for key in keys if key in info), None)


def numbers_in(info: Any, row: int | None = None) -> Numbers:
    """Returns the numbers in an `info`. With `row`, it reads one copy of a vector environment."""
    found = _walk(info, "", row, _MAX_INFO_DEPTH) if isinstance(info, Mapping) else ()
    return dict(itertools.islice(found, MAX_INFO_NAMES + 1))  # one more lets the learner warn


def _walk(
    group: Mapping[Any, Any], prefix: str, row: int | None, levels: int
) -> Iterator[tuple[str, float]]:
    for key, value in group.items():
        name = f"{prefix}{key}"
        if len(name) > _MAX_NAME_LENGTH or not name.isprintable() or key in FINAL_KEYS:
            continue
        if row is not None and not _is_in_row(group, str(key), row):
            continue
        if isinstance(value, Mapping):
            yield from _walk(value, f"{name}/", row, levels - 1) if levels > 1 else ()
        elif (number := _as_number(value, row)) is not None:
            yield name, number


def _is_in_row(group: Mapping[Any, Any], key: str, row: int) -> bool:
    """Returns whether the copy gave that key, which Gymnasium says in `_KEY` beside `KEY`."""
    is_flags = key.startswith("_") and key[1:] in group
    return not is_flags and (f"_{key}" not in group or bool(group[f"_{key}"][row]))


def _as_number(value: Any, row: int | None) -> float | None:
    if row is not None and isinstance(value, np.ndarray) and value.ndim and row < len(value):
        value = value[row]
    if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:
        value = value.item()
    if not isinstance(value, int | float) or abs(value) > 1e100 or math.isnan(value):
        return None
    return float(value)
