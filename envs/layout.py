"""How each leaf of an environment's own spaces maps to observation parts and action heads."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..core.spaces import Head, Layout, Part

_MOST_CHANNELS = 16
_SMALLEST_GREY_IMAGE = 32  # a smaller table of bytes is more likely a board


class Leaf(NamedTuple):
    name: str
    path: tuple[str | int, ...]
    layout: Layout


def leaves(layout: Layout, name: str, path: tuple[str | int, ...] = ()) -> Iterator[Leaf]:
    if not layout.children:
        yield Leaf(name, path, layout)
    for child in layout.children:
        yield from leaves(child, f"{name}.{child.key}", (*path, child.key))


def is_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] < shape[2]


def part_of(leaf: Layout) -> Part:
    shape = leaf.shape
    if leaf.sizes:
        return Part(kind="categories", shape=(len(leaf.sizes),), sizes=leaf.sizes)
    if leaf.type == "Box" and leaf.dtype == "uint8":
        if len(shape) == 2 and min(shape) >= _SMALLEST_GREY_IMAGE:
            return Part(kind="image", shape=(*shape, 1))
        if len(shape) == 3 and min(shape[0], shape[2]) <= _MOST_CHANNELS:
            shape = (*shape[1:], shape[0]) if is_channels_first(shape) else shape
            return Part(kind="image", shape=shape)
    return Part(kind="vector", shape=(math.prod(shape),))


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
