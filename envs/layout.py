"""Maps an environment's own spaces to observation parts and action heads."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..core.codec import Array
from ..core.errors import ConfigError, suggest
from ..core.imports import is_import_path
from ..core.spaces import MIN_IMAGE_SIZE, EnvConfig, Head, Interpretation, Layout, Part, Spaces

_MAX_CHANNELS = 16
_MAX_CODES = 256
_MIN_GREY_IMAGE_SIDE = 32  # a smaller table of bytes is more likely a board

_MIN_SIDE = 3
_MIN_BYTE_IMAGE_SIDE = 28
"""A smaller array of bytes more likely holds codes, in a space that has the widest bounds."""
_FEW_CODES = 32


class Leaf(NamedTuple):
    name: str
    path: tuple[str | int, ...]
    layout: Layout


class ActionRange(NamedTuple):
    """A Box gets `origin + scale * action`, rounded if it holds integers, and then clipped."""

    origin: Array
    scale: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, box: Layout) -> "ActionRange":
        low = np.array([-np.inf if bound is None else bound for bound in box.low])
        high = np.array([np.inf if bound is None else bound for bound in box.high])
        is_bounded = np.isfinite(low) & np.isfinite(high)
        nearest_zero = np.zeros_like(low).clip(low, high)
        start, end = (np.where(is_bounded, bound, nearest_zero) for bound in (low, high))
        # With half a step beyond each bound, every integer gets an equal share of -1 to 1.
        half_range = (end - start) / 2 + (0.5 if holds_integers(box) else 0)
        return cls((start + end) / 2, np.where(is_bounded, half_range, 1), low, high)


def holds_integers(box: Layout) -> bool:
    return not box.dtype.startswith("float")


def leaves(layout: Layout, name: str, path: tuple[str | int, ...] = ()) -> Iterator[Leaf]:
    """Yields each space that is not a Dict or a Tuple, with its name and path. It skips text."""
    if not layout.children and layout.type != "Text":
        yield Leaf(name, path, layout)
    for child in layout.children:
        yield from leaves(child, f"{name}.{child.key}", (*path, child.key))


def texts(layout: Layout, name: str) -> Iterator[str]:
    if layout.type == "Text":
        yield name
    for child in layout.children:
        yield from texts(child, f"{name}.{child.key}")


def is_channels_first(shape: tuple[int, ...], kind: str = "image") -> bool:
    """Guesses whether the channels come first. A square board may have more planes than rows."""
    is_board = kind == "grid" and shape[0] == shape[1]
    return len(shape) == 3 and shape[0] < shape[2] and not is_board


def count_codes(leaf: Layout) -> int | None:
    """Returns how many values the leaf can take, if they are integers that fit in a byte."""
    if not leaf.span or leaf.dtype.startswith("float"):
        return None
    count = int(leaf.span[1] - leaf.span[0]) + 1
    return count if count <= _MAX_CODES else None


def _image_shape(leaf: Layout, kind: str = "image") -> tuple[int, ...] | None:
    """Returns (height, width, channels), if the leaf has the axes of an image."""
    shape = leaf.shape
    if leaf.type not in ("Box", "MultiBinary") or len(shape) not in (2, 3):
        return None
    if len(shape) == 2:
        return (*shape, 1)
    return (*shape[1:], shape[0]) if is_channels_first(shape, kind) else shape


def part_of(leaf: Layout, meaning: Interpretation | None = None) -> Part:
    """Returns a leaf's part. With no `meaning`, the dtype decides, as in runs of format 1."""
    if leaf.sizes:
        return Part(kind="categories", shape=(len(leaf.sizes),), sizes=leaf.sizes)
    shape = _image_shape(leaf)
    if shape and meaning == "grid":
        return Part(kind="grid", shape=_image_shape(leaf, "grid") or shape, span=leaf.span)
    if shape and meaning == "image":
        span = leaf.span if leaf.span and leaf.span[0] < leaf.span[1] else (0, 1)
        is_bytes = leaf.dtype in ("uint8", "bool") or leaf.type == "MultiBinary"
        own_span = None if is_bytes and span == (0, 255) else span
        return Part(kind="image", shape=shape, span=own_span, is_float=not is_bytes)
    if shape and not meaning and leaf.type == "Box" and leaf.dtype == "uint8":
        is_grey = len(leaf.shape) == 2
        is_image = min(leaf.shape) >= _MIN_GREY_IMAGE_SIDE if is_grey else shape[2] <= _MAX_CHANNELS
        if is_image:
            return Part(kind="image", shape=shape)
    return Part(kind="vector", shape=(math.prod(leaf.shape),))


def heads_of(layout: Layout, name: str = "action") -> Iterator[tuple[str, Head]]:
    for leaf_name, _, leaf in leaves(layout, name):
        match leaf.type:
            case "Discrete":
                yield leaf_name, Head(kind="choice", size=leaf.sizes[0])
            case "MultiDiscrete":
                for index, size in enumerate(leaf.sizes):
                    yield f"{leaf_name}.{index}", Head(kind="choice", size=size)
            case "MultiBinary":
                yield leaf_name, Head(kind="bits", size=math.prod(leaf.shape))
            case _:
                yield leaf_name, Head(kind="continuous", size=math.prod(leaf.shape))


def maskable_heads(layout: Layout) -> dict[str, Head]:
    """Returns the discrete heads, in the order in which a flat mask lists them."""
    return {name: head for name, head in heads_of(layout) if head.kind != "continuous"}


def grids_of(spaces: Spaces) -> dict[str, Layout]:
    """Returns the observations that could be images or grids, by name."""
    layouts = filter(None, (own.observation_layout for own in spaces.each))
    found = (leaf for layout in layouts for leaf in leaves(layout, "observation"))
    return {name: leaf for name, _, leaf in found if _image_shape(leaf)}


def guess(spaces: Spaces, network: str | None) -> dict[str, Interpretation]:
    """Returns `env.observations` for a new run, for those arrays whose dtype would mislead.

    `network` is the type that the user named. For the types that went by the dtype in the first
    release, inputs keep their shapes.
    """
    meanings: dict[str, Interpretation] = {}
    for name, leaf in grids_of(spaces).items():
        by_dtype = part_of(leaf)
        meaning = _likeliest_meaning(leaf)
        if network in ("nature", "impala") and by_dtype.kind == "image":
            meaning = "image"
        elif network in ("nature", "impala"):
            meaning = "image" if _is_large_image(leaf) else "vector"
        elif network and (network == "mlp" or is_import_path(network)):
            meaning = "image" if by_dtype.kind == "image" else "vector"
        if part_of(leaf, meaning) != by_dtype:
            meanings[name] = meaning
    return meanings


def _is_large_image(leaf: Layout) -> bool:
    height, width, channels = _image_shape(leaf) or ()
    return min(height, width) >= MIN_IMAGE_SIZE and channels <= _MAX_CHANNELS and bool(leaf.span)


def _likeliest_meaning(leaf: Layout) -> Interpretation:
    side = min((_image_shape(leaf, "grid") or ())[:2])
    codes = count_codes(leaf)
    if not leaf.span or side < _MIN_SIDE:
        return "vector"
    if _is_large_image(leaf):
        return "grid" if codes and 2 < codes <= _FEW_CODES else "image"
    if codes == _MAX_CODES:
        return "image" if side >= _MIN_BYTE_IMAGE_SIDE and part_of(leaf).kind == "image" else "grid"
    if len(leaf.shape) == 3:
        return "grid" if codes else "image"
    # Two axes are as often a table of quantities, whose rows have no spatial order.
    return "grid" if codes and codes <= _FEW_CODES else "vector"


def interpret(spaces: Spaces, config: EnvConfig) -> Spaces:
    """Returns the spaces as `env.observations` and `env.action_limit` have them."""
    meanings = config.observations
    grids = grids_of(spaces)
    for name in meanings.keys() - grids.keys():
        hint = suggest(name, grids) if grids else "Remove the setting."
        raise ConfigError(f"env.observations: {name!r} is no observation of 2 or 3 axes. {hint}")
    return spaces.map(
        lambda own: _limit_actions(_interpret_one(own, meanings), config.action_limit)
    )


def _interpret_one(spaces: Spaces, meanings: Mapping[str, Interpretation]) -> Spaces:
    grids = grids_of(spaces)
    meanings = {name: meaning for name, meaning in meanings.items() if name in grids}
    for name, meaning in meanings.items():
        if meaning == "grid" and not count_codes(grids[name]):
            raise ConfigError(
                f"env.observations: as a grid, {name!r} needs an integer dtype, and bounds that "
                f"allow at most {_MAX_CODES} values. Change its space, or make it an image."
            )
    parts = {name: part_of(grids[name], meaning) for name, meaning in meanings.items()}
    return spaces.model_copy(update={"observations": spaces.observations | parts})


def has_unbounded_actions(spaces: Spaces) -> bool:
    layouts = filter(None, (own.action_layout for own in spaces.each))
    boxes = (leaf for layout in layouts for _, _, leaf in leaves(layout, "action"))
    return any(None in box.low + box.high for box in boxes)


def _limit_actions(spaces: Spaces, limit: float | None) -> Spaces:
    def limited(layout: Layout, limit: float) -> Layout:
        origin, _, low, high = ActionRange.of(layout)
        bounds = {
            "low": tuple(np.where(np.isfinite(low), low, origin - limit).tolist()),
            "high": tuple(np.where(np.isfinite(high), high, origin + limit).tolist()),
            "children": tuple(limited(child, limit) for child in layout.children),
        }
        return layout.model_copy(update=bounds)

    if not (limit and spaces.action_layout):
        return spaces
    return spaces.model_copy(update={"action_layout": limited(spaces.action_layout, limit)})


def describe_choices(spaces: Spaces) -> list[str]:
    """Returns log lines that say how observations are read, and which wrappers are replaced."""
    lines = []
    for name, leaf in grids_of(spaces).items():
        part = spaces.observations[name]
        low, high = part.span or (0, 255)
        taken = {
            "image": f"an image of {part.shape[-1]} channels, with values from {low:g} to {high:g}",
            "grid": f"a grid of {part.shape[-1]} planes, with codes from {low:g} to {high:g}",
        }.get(part.kind, "a flat vector")
        lines.append(
            f"{name!r}, {leaf.dtype} of {leaf.shape}, is taken as {taken} (env.observations)."
        )
    layout = spaces.observation_layout
    for name in texts(layout, "observation") if layout else ():
        lines.append(f"{name!r} is text, and is left out. If it matters, encode it in a wrapper.")
    for kind in spaces.normalized:
        lines.append(f"The run normalises {kind} itself, in place of the environment's wrapper.")
    return lines
