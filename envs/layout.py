"""How each leaf of an environment's own spaces maps to observation parts and action heads."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..core.spaces import Head, Interpretation, Layout, Part

MOST_CHANNELS = 16
MOST_CODES = 256
SMALLEST_IMAGE = 32  # a smaller table of bytes is more likely a board


class Leaf(NamedTuple):
    name: str
    path: tuple[str | int, ...]
    layout: Layout


def leaves(layout: Layout, name: str, path: tuple[str | int, ...] = ()) -> Iterator[Leaf]:
    """Text is left out."""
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
    """A square board may have more planes than rows."""
    is_board = kind == "grid" and shape[0] == shape[1]
    return len(shape) == 3 and shape[0] < shape[2] and not is_board


def count_codes(leaf: Layout) -> int | None:
    """How many values it can take, if they are whole numbers that fit a byte."""
    if not leaf.span or leaf.dtype.startswith("float"):
        return None
    count = int(leaf.span[1] - leaf.span[0]) + 1
    return count if count <= MOST_CODES else None


def picture_shape(leaf: Layout, kind: str = "image") -> tuple[int, ...] | None:
    """(height, width, channels), if the leaf has the axes of an image."""
    shape = leaf.shape
    if leaf.type not in ("Box", "MultiBinary") or len(shape) not in (2, 3):
        return None
    if len(shape) == 2:
        return (*shape, 1)
    return (*shape[1:], shape[0]) if is_channels_first(shape, kind) else shape


def part_of(leaf: Layout, meaning: Interpretation | None = None) -> Part:
    """With no `meaning`, it goes by the dtype, as runs of format 1 do."""
    if leaf.sizes:
        return Part(kind="categories", shape=(len(leaf.sizes),), sizes=leaf.sizes)
    shape = picture_shape(leaf)
    if shape and meaning == "grid":
        return Part(kind="grid", shape=picture_shape(leaf, "grid") or shape, span=leaf.span)
    if shape and meaning == "image":
        span = leaf.span if leaf.span and leaf.span[0] < leaf.span[1] else (0, 1)
        is_bytes = leaf.dtype in ("uint8", "bool") or leaf.type == "MultiBinary"
        own_span = None if is_bytes and span == (0, 255) else span
        return Part(kind="image", shape=shape, span=own_span, is_float=not is_bytes)
    if shape and not meaning and leaf.type == "Box" and leaf.dtype == "uint8":
        is_grey = len(leaf.shape) == 2
        if min(leaf.shape) >= SMALLEST_IMAGE if is_grey else shape[2] <= MOST_CHANNELS:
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
    """In the order in which a flat mask lists them."""
    return {name: head for name, head in heads_of(layout) if head.kind != "continuous"}
