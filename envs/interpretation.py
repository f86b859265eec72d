"""Decides from its shape and bounds what an array is, and says what it chose."""

from collections.abc import Mapping

from ..core.errors import ConfigError
from ..core.imports import is_import_path
from ..core.spaces import SMALLEST_PICTURE, Interpretation, Layout, Spaces
from ..core.suggest import suggest
from .layout import MOST_CHANNELS, MOST_CODES, count_codes, leaves, part_of, picture_shape, texts

_SMALLEST_SIDE = 3
_SMALLEST_BYTE_IMAGE = 28
"""Fewer bytes a side are more likely codes, whose space was given the widest bounds."""
_FEW_CODES = 32


def grids_of(spaces: Spaces) -> dict[str, Layout]:
    """The observations that could be images or grids, by name."""
    layouts = filter(None, (own.observation_layout for own in spaces.each))
    found = (leaf for layout in layouts for leaf in leaves(layout, "observation"))
    return {name: leaf for name, _, leaf in found if picture_shape(leaf)}


def guess(spaces: Spaces, network: str | None) -> dict[str, Interpretation]:
    """`env.observations` for a new run, where the dtype alone would mislead.

    `network` is the type that the user named. For one that took the dtype's word in the first
    release, inputs keep their shapes.
    """
    meanings: dict[str, Interpretation] = {}
    for name, leaf in grids_of(spaces).items():
        by_dtype = part_of(leaf)
        meaning = _likeliest(leaf)
        if network in ("nature", "impala") and by_dtype.kind == "image":
            meaning = "image"
        elif network in ("nature", "impala"):
            meaning = "image" if _is_picture(leaf) else "vector"
        elif network and (network == "mlp" or is_import_path(network)):
            meaning = "image" if by_dtype.kind == "image" else "vector"
        if part_of(leaf, meaning) != by_dtype:
            meanings[name] = meaning
    return meanings


def _is_picture(leaf: Layout) -> bool:
    height, width, channels = picture_shape(leaf) or ()
    return min(height, width) >= SMALLEST_PICTURE and channels <= MOST_CHANNELS and bool(leaf.span)


def _likeliest(leaf: Layout) -> Interpretation:
    side = min((picture_shape(leaf, "grid") or ())[:2])
    codes = count_codes(leaf)
    if not leaf.span or side < _SMALLEST_SIDE:
        return "vector"
    if _is_picture(leaf):
        return "grid" if codes and 2 < codes <= _FEW_CODES else "image"
    if codes == MOST_CODES:
        return "image" if side >= _SMALLEST_BYTE_IMAGE and part_of(leaf).kind == "image" else "grid"
    if len(leaf.shape) == 3:
        return "grid" if codes else "image"
    # With two axes it is as often a table of amounts, whose rows are no neighbours.
    return "grid" if codes and codes <= _FEW_CODES else "vector"


def interpret(spaces: Spaces, meanings: Mapping[str, Interpretation]) -> Spaces:
    grids = grids_of(spaces)
    for name in meanings.keys() - grids.keys():
        hint = suggest(name, grids) if grids else "Remove the setting."
        raise ConfigError(f"env.observations: {name!r} is no observation of 2 or 3 axes. {hint}")
    return spaces.map(lambda own: _interpret_one(own, meanings))


def _interpret_one(spaces: Spaces, meanings: Mapping[str, Interpretation]) -> Spaces:
    grids = grids_of(spaces)
    meanings = {name: meaning for name, meaning in meanings.items() if name in grids}
    for name, meaning in meanings.items():
        if meaning == "grid" and not count_codes(grids[name]):
            raise ConfigError(
                f"env.observations: as a grid, {name!r} needs an integer dtype, and bounds that "
                f"allow at most {MOST_CODES} values. Change its space, or make it an image."
            )
    parts = {name: part_of(grids[name], meaning) for name, meaning in meanings.items()}
    return spaces.model_copy(update={"observations": spaces.observations | parts})


def describe_choices(spaces: Spaces) -> list[str]:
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
    for name in (
        texts(spaces.observation_layout, "observation") if spaces.observation_layout else ()
    ):
        lines.append(f"{name!r} is text, and is left out. If it matters, encode it in a wrapper.")
    return lines
