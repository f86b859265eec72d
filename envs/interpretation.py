"""Decides from its shape and bounds whether an observation is an image, and says what it chose."""

from collections.abc import Mapping

from ..core.errors import ConfigError
from ..core.spaces import Interpretation, Layout, Spaces
from ..core.suggest import suggest
from .layout import MOST_CHANNELS, leaves, part_of, picture_shape

_SMALLEST_PICTURE = 36
"""The least that the default CNN takes. A smaller grid is more likely a board, or codes."""


def grids_of(spaces: Spaces) -> dict[str, Layout]:
    """The observations that could be images, by name."""
    found = leaves(spaces.observation_layout, "observation") if spaces.observation_layout else ()
    return {name: leaf for name, _, leaf in found if picture_shape(leaf)}


def guess(spaces: Spaces, network: str | None) -> dict[str, Interpretation]:
    """`env.observations` for a new run, where the dtype alone would mislead.

    `network` is the type that the user named, whose inputs then keep their shapes.
    """
    meanings: dict[str, Interpretation] = {}
    for name, leaf in grids_of(spaces).items():
        height, width, channels = picture_shape(leaf) or ()
        is_large = min(height, width) >= _SMALLEST_PICTURE and channels <= MOST_CHANNELS
        by_dtype = part_of(leaf)
        if network is None:
            is_image = is_large and leaf.span is not None
        elif network in ("nature", "impala"):
            is_image = by_dtype.kind == "image" or (is_large and leaf.span is not None)
        else:
            is_image = by_dtype.kind == "image"
        meaning: Interpretation = "image" if is_image else "vector"
        if part_of(leaf, meaning) != by_dtype:
            meanings[name] = meaning
    return meanings


def interpret(spaces: Spaces, meanings: Mapping[str, Interpretation]) -> Spaces:
    grids = grids_of(spaces)
    for name in meanings.keys() - grids.keys():
        hint = suggest(name, grids) if grids else "Remove the setting."
        raise ConfigError(f"env.observations: {name!r} is no observation of 2 or 3 axes. {hint}")
    parts = {name: part_of(grids[name], meaning) for name, meaning in meanings.items()}
    return spaces.model_copy(update={"observations": spaces.observations | parts})


def describe_choices(spaces: Spaces) -> list[str]:
    lines = []
    for name, leaf in grids_of(spaces).items():
        part = spaces.observations[name]
        low, high = part.span or (0, 255)
        taken = f"an image of {part.shape[-1]} channels, with values from {low:g} to {high:g}"
        lines.append(
            f"{name!r}, {leaf.dtype} of {leaf.shape}, is taken as "
            f"{taken if part.kind == 'image' else 'a flat vector'} (env.observations)."
        )
    return lines
