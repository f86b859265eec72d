"""Converts Gymnasium's spaces to `Spaces`, and names any that cannot be trained on."""

from collections.abc import Iterable
from typing import Any, Literal, NoReturn, TypeVar

from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.signature import MAX_FIELDS, MAX_NAME_LENGTH
from ..core.spaces import Layout, MaskSource, Part, Spaces, mask_name
from .conversion import MASK_KEY
from .layout import heads_of, leaves, maskable_heads, part_of

Named = TypeVar("Named")

_OTHER_FIELDS = 12  # a trajectory also has rewards, end flags and the like
_MAX_SPACE_NAME_LENGTH = MAX_NAME_LENGTH - 16  # leaves room for a field's prefix
_NO_BOUND = 1e30  # the largest float often stands in for infinity
_NO_INTEGER_BOUND = 2**31 - 1
_MAX_PIXEL_VALUE = 2**16
_ADVICE = "Change it with a wrapper in env.wrappers, or change env.id."


def describe(
    observation_space: Space[Any],
    action_space: Space[Any],
    action_masks: bool,
    other_mask_source: MaskSource | None = None,
) -> Spaces:
    """Returns one agent's spaces. `other_mask_source` counts if the observation has no mask."""
    action_layout = _layout(action_space, "action")
    maskable = maskable_heads(action_layout) if action_masks else {}
    source = other_mask_source if maskable else None
    if maskable and isinstance(observation_space, Dict) and MASK_KEY in observation_space.spaces:
        source = "observation"
        others = [(key, inner) for key, inner in observation_space.items() if key != MASK_KEY]
        observation_space = Dict(others)
    observation_layout = _layout(observation_space, "observation")

    parts = [(name, part_of(leaf)) for name, _, leaf in leaves(observation_layout, "observation")]
    if not parts:
        raise ConfigError(f"The observation is all text. {_ADVICE}")
    if source:
        parts += [(mask_name(n), Part(kind="mask", shape=(h.size,))) for n, h in maskable.items()]
    heads = _by_name(heads_of(action_layout))
    if 2 * len(parts) + len(heads) > MAX_FIELDS - _OTHER_FIELDS:
        raise ConfigError(
            f"The environment has {len(parts)} observation parts and masks, which count twice, and "
            f"{len(heads)} action heads. A trajectory has room for {MAX_FIELDS - _OTHER_FIELDS}. "
            + _ADVICE
        )
    return Spaces(
        observations=_by_name(parts),
        actions=heads,
        observation_layout=observation_layout,
        action_layout=action_layout,
        mask_source=source,
    )


def _layout(space: Space[Any], name: str, key: str | int = "") -> Layout:
    def refuse(what: str) -> NoReturn:
        raise ConfigError(f"The space of {name!r} is {what}, which cannot be trained. {_ADVICE}")

    if isinstance(space, Dict | Tuple):
        kind: Literal["Dict", "Tuple"] = "Dict" if isinstance(space, Dict) else "Tuple"
        items: list[Any] = list(space.items() if isinstance(space, Dict) else enumerate(space))
        if not items:
            refuse(f"an empty {kind}")
        if not all(isinstance(inner_key, str | int) for inner_key, _ in items):
            refuse("a Dict with keys other than strings and integers")
        children = tuple(_layout(inner, f"{name}.{at}", at) for at, inner in items)
        return Layout(type=kind, key=key, children=children)

    is_text = isinstance(space, Text) or (space.dtype is not None and space.dtype.kind == "U")
    if is_text and name.startswith("observation.") and isinstance(key, str):
        return Layout(type="Text", key=key)

    details: dict[str, Any]
    match space:
        case Discrete():
            details = {"type": "Discrete", "starts": [space.start], "sizes": [space.n]}
        case MultiDiscrete():
            details = {
                "type": "MultiDiscrete",
                "starts": space.start.flat,
                "sizes": space.nvec.flat,
            }
        case MultiBinary():
            details = {"type": "MultiBinary", "span": (0, 1)}
        case Box() if name.startswith("action"):
            details = {"type": "Box", "low": _bounds(space.low), "high": _bounds(space.high)}
        case Box():
            details = {"type": "Box", "span": _span(space)}
        case _:
            refuse(f"a {type(space).__name__} space")
    shape = space.shape or ()
    if 0 in shape:
        refuse(f"an empty {details['type']}")
    return Layout(key=key, shape=shape, dtype=str(space.dtype), **details)


def _bounds(values: Array) -> list[float | None]:
    least = _NO_BOUND if values.dtype.kind == "f" else _NO_INTEGER_BOUND
    return [float(value) if abs(value) < least else None for value in values.ravel().tolist()]


def _span(box: Box) -> tuple[float, float] | None:
    """Returns the lowest and highest bound, or None if they are too wide to be real."""
    if not box.low.size:
        return None
    low, high = float(box.low.min()), float(box.high.max())
    return (low, high) if max(-low, high) <= _MAX_PIXEL_VALUE else None


def _by_name(items: Iterable[tuple[str, Named]]) -> dict[str, Named]:
    found: dict[str, Named] = {}
    for name, item in items:
        if name in found:
            raise ConfigError(f"Two spaces are named {name!r}. {_ADVICE}")
        if len(name) > _MAX_SPACE_NAME_LENGTH or not name.isprintable():
            raise ConfigError(
                f"The name {name!r} must be at most {_MAX_SPACE_NAME_LENGTH} printable "
                f"characters. {_ADVICE}"
            )
        found[name] = item
    return found
