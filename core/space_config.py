"""Holds a space as the user writes it in YAML, for a simulator that Headrace cannot build."""

import math
import re
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, model_serializer, model_validator

from .settings import Count, Settings

_ARGUMENTS = {
    "box": ("low", "high", "shape", "dtype"),
    "discrete": ("n", "start"),
    "multi_discrete": ("nvec", "start"),
    "multi_binary": ("n", "shape"),
    "dict": ("spaces",),
    "tuple": ("spaces",),
}
_MAX_NUMBERS = 1 << 26


def _snake_case(name: Any) -> Any:
    """Accepts Gymnasium's spelling of a type too, as in MultiDiscrete."""
    return re.sub(r"^multi[-_]?", "multi_", name.lower()) if isinstance(name, str) else name


def _as_bounds(value: Any) -> Any:
    """Returns numbers in nested lists. None stands for infinity, which JSON lacks."""
    if isinstance(value, list | tuple):
        return [_as_bounds(each) for each in value]
    if value is None or (isinstance(value, str) and re.fullmatch(r"[-+]?inf", value)):
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise ValueError("should be a number, .inf, or a list of those")
    return None if math.isinf(value) else value


def _as_tuple(value: Any) -> Any:
    return (value,) if isinstance(value, int) else value


def _by_key(value: Any) -> Any:
    is_list = isinstance(value, list | tuple)
    return {str(index): each for index, each in enumerate(value)} if is_list else value


Bounds = Annotated[Any, BeforeValidator(_as_bounds)]


class SpaceConfig(Settings):
    """These settings describe a Gymnasium space, by the names of its constructor's arguments."""

    type: Annotated[
        Literal["box", "discrete", "multi_discrete", "multi_binary", "dict", "tuple"],
        BeforeValidator(_snake_case),
    ]
    """This is the kind of space."""
    low: Bounds = None
    """This is a box's lowest value, or a list with one for each number. By default it has none."""
    high: Bounds = None
    """This is a box's highest value, or a list with one for each number. By default it has none."""
    shape: Annotated[tuple[Count, ...] | None, BeforeValidator(_as_tuple)] = None
    """This is the shape of a box or of a multi_binary. A box's default is that of its bounds."""
    dtype: Literal[
        "float32", "float64", "uint8", "uint16", "uint32", "int8", "int16", "int32", "int64"
    ] = "float32"
    """A box holds numbers of this type. An image's is usually uint8."""
    n: Count | None = None
    """A discrete space has this many choices, and a multi_binary this many bits."""
    nvec: tuple[Count, ...] = ()
    """A multi_discrete has this many choices in each of its places."""
    start: int = 0
    """The choices of a discrete or a multi_discrete are counted from this number."""
    spaces: Annotated[dict[str, "SpaceConfig"], BeforeValidator(_by_key)] = {}
    """A dict has these spaces by key, and a tuple has them as a list."""
    masked: bool = False
    """If this is true of the whole action space, simulators may send action masks."""

    @model_serializer(mode="wrap")
    def _as_written(self, serialize: Any) -> Any:
        """Leaves out the defaults, most of which belong to other types."""
        fields = type(self).model_fields
        return {k: v for k, v in serialize(self).items() if getattr(self, k) != fields[k].default}

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        own = _ARGUMENTS[self.type]
        for name, field in type(self).model_fields.items():
            if name not in (*own, "type", "masked") and getattr(self, name) != field.default:
                raise ValueError(f"a {self.type} takes {' and '.join(own)}, but no {name}")
        if any(inner.masked for inner in self.spaces.values()):
            raise ValueError("put `masked` on the whole action space, not on a part of it")
        if self.type == "box":
            self.bounds()
        elif not getattr(self, own[0]) and not self.shape:
            raise ValueError(f"a {self.type} needs `{own[0]}`")
        elif self.n and self.shape:
            raise ValueError("a multi_binary takes n or shape, but not both")
        if self.type == "tuple" and list(self.spaces) != [*map(str, range(len(self.spaces)))]:
            raise ValueError("a tuple takes its `spaces` as a list")
        return self

    def bounds(self) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
        """Returns a box's `low` and `high` in its whole shape, or raises ValueError."""
        try:
            low, high = (np.array(bound, np.float64) for bound in (self.low, self.high))
        except ValueError:
            raise ValueError("the lists in low and high must have equal lengths") from None
        shape = self.shape if self.shape is not None else low.shape or high.shape
        if self.shape is None and not shape:
            raise ValueError("a box needs a `shape`, or a list for `low` or `high`")
        if not 0 < math.prod(shape) <= _MAX_NUMBERS:
            raise ValueError(f"a box may hold 1 to {_MAX_NUMBERS:,} numbers")
        for name, bound in (("low", low), ("high", high)):
            if bound.shape not in ((), shape):
                raise ValueError(f"{name} has the shape {bound.shape}, but the box has {shape}")
        least, most = -np.inf, np.inf
        if not self.dtype.startswith("float"):
            limits = np.iinfo(self.dtype)
            least, most = max(limits.min, -(2**53)), min(limits.max, 2**53)
        low, high = np.where(np.isnan(low), least, low), np.where(np.isnan(high), most, high)
        if (low > high).any():
            raise ValueError("low must not be above high")
        if low.min() < least or high.max() > most:
            raise ValueError(f"the bounds must fit {self.dtype}")
        return np.broadcast_to(low, shape), np.broadcast_to(high, shape)
