"""Internal: checks observations and actions against their spaces, and converts them to messages.

`PolicyClient` and the server both use this, so they refuse the same values in the same words.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.codec import Array
from ..core.errors import RefusedError
from ..proto import policy_pb2 as pb

MAX_MAGNITUDE = 1e9
"""A number with no bound may be this large. More is a fault, and would ruin the normalisers."""
_NO_BOUND = 1e30  # the largest float often stands in for infinity
_ROUNDING = 1e-6
_MOST_AS_NUMBERS = 256
"""A larger observation travels as bytes."""


class ValueCodec:
    """A codec converts one space's values, and raises RefusedError for one that does not fit."""

    def __init__(self, space: pb.Space, name: str, is_observation: bool) -> None:
        self._name = name
        self._type = space.type
        self.is_optional = space.is_optional
        self._parts = {
            part.key: ValueCodec(part, f"{name}.{part.key}", is_observation) for part in space.parts
        }
        self._keys = {p.key: int(p.key) if p.key_is_integer else p.key for p in space.parts}
        self.size: int = sum(part.size for part in self._parts.values())
        """A value has this many numbers."""
        if self._parts:
            return
        self._shape = tuple(space.shape)
        self.size = math.prod(self._shape)
        self._dtype = np.dtype(space.dtype).newbyteorder("<")
        self._as_bytes = is_observation and self.size > _MOST_AS_NUMBERS
        self._bounds = np.array(space.low or [-np.inf]), np.array(space.high or [np.inf])
        may_overshoot = is_observation and space.type == pb.Space.BOX
        self._lowest, self._highest = _limits(*self._bounds, self._dtype, may_overshoot)
        self._takes_any_byte = bool(self._lowest.max() <= 0 and self._highest.min() >= 255)

    def encode(self, value: Any, message: pb.Value) -> None:
        """Writes a value, as Gymnasium would have it, into an empty message."""
        if self._parts:
            for key, part in self._present(self._by_key(value)).items():
                self._parts[key].encode(part, message.parts[key])
            return
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._misfit(f"is not an array of numbers ({error})") from None
        if array.dtype.kind not in "biuf":
            raise self._misfit(f"must hold numbers, but is {value!r:.60}")
        if array.shape != self._shape and (array.ndim > 1 or array.size != self.size):
            raise self._misfit(f"has shape {array.shape}, but its space has {self._shape}")
        flat = array.ravel()
        self._check(flat)
        if self._as_bytes:
            message.data = flat.astype(self._dtype, copy=False).tobytes()
        else:
            message.numbers.extend(flat.astype(np.float64).tolist())

    def write(self, value: Any, message: pb.Value) -> None:
        """Writes a value that is known to fit into an empty message, as numbers."""
        for key, part in self._parts.items():
            part.write(value[self._keys[key]], message.parts[key])
        if not self._parts:
            message.numbers.extend(np.ravel(value).astype(np.float64).tolist())

    def decode(self, message: pb.Value) -> Any:
        """Returns an int for a discrete space, a dict or tuple for those, and else an array."""
        if self._parts:
            present = self._present(message.parts)
            parts = {self._keys[key]: self._parts[key].decode(v) for key, v in present.items()}
            is_whole_tuple = self._type == pb.Space.TUPLE and len(parts) == len(self._parts)
            return tuple(parts.values()) if is_whole_tuple else parts
        if data := message.data:
            if len(data) != (needed := self.size * self._dtype.itemsize):
                raise self._misfit(f"has {len(data)} bytes, but its space needs {needed}")
            flat = np.frombuffer(data, self._dtype)
        elif (count := len(message.numbers)) != self.size:
            raise self._misfit(f"has {count} numbers, but its space has {self.size}")
        else:
            flat = np.array(message.numbers[:])
        self._check(flat)
        if self._type == pb.Space.DISCRETE:
            return int(flat[0])
        return flat.astype(self._dtype, copy=False).reshape(self._shape)

    def _by_key(self, value: Any) -> Mapping[str, Any]:
        if isinstance(value, Mapping):
            return {str(key): part for key, part in value.items()}
        if self._type == pb.Space.DICT:
            raise self._misfit(f"must be a dict with the keys {', '.join(self._parts)}")
        if not isinstance(value, Sequence | np.ndarray) or len(value) != len(self._parts):
            raise self._misfit(f"must be a tuple of {len(self._parts)} parts")
        return {str(index): part for index, part in enumerate(value)}

    def _present(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the given parts that the space has, in its order."""
        for key, part in self._parts.items():
            if key not in given and not part.is_optional:
                raise self._misfit(f"lacks the part {key!r}")
        return {key: given[key] for key in self._parts if key in given}

    def _check(self, flat: Array) -> None:
        if flat.dtype == np.uint8 and self._takes_any_byte:
            return
        fits = (flat >= self._lowest) & (flat <= self._highest)  # false for NaN too
        if flat.dtype.kind == "f" and self._dtype.kind != "f":
            fits &= flat == np.floor(flat)
        if np.count_nonzero(fits) == self.size:
            return
        index = int(fits.argmin())
        low, high = (bound[index % len(bound)] for bound in self._bounds)
        kind = "finite numbers" if self._dtype.kind == "f" else "whole numbers"
        span = f"from {low:g} to {high:g}"
        if max(-low, high) > _NO_BOUND:
            span = f"from {self._lowest[index % len(self._lowest)]:g} to "
            span += f"{self._highest[index % len(self._highest)]:g}"
        place = f" at index {index}" if self.size > 1 else ""
        raise self._misfit(f"holds {flat[index]:g}{place}, but its space has {kind} {span}")

    def _misfit(self, problem: str) -> RefusedError:
        return RefusedError(f"The {self._name} {problem}.")


def _limits(
    low: Array, high: Array, dtype: np.dtype[Any], may_overshoot: bool
) -> tuple[Array, Array]:
    """Returns the lowest and highest values that are accepted.

    Sensors and physics overshoot their bounds, so an observation may do so by the width of its
    range. What lies further out is a fault, such as other units or unset memory.
    """
    low = np.where(low < -_NO_BOUND, -np.inf, low)
    high = np.where(high > _NO_BOUND, np.inf, high)
    slack = high - low if may_overshoot else 0
    lowest, highest = low - slack, high + slack
    if dtype.kind == "f":
        lowest = lowest - _ROUNDING * np.maximum(1, np.abs(lowest))
        highest = highest + _ROUNDING * np.maximum(1, np.abs(highest))
    finite = [np.abs(np.where(np.isinf(bound), 0, bound)) for bound in (low, high)]
    widest = MAX_MAGNITUDE + np.maximum(*finite)
    lowest = np.where(np.isinf(lowest), -widest, lowest)
    highest = np.where(np.isinf(highest), widest, highest)
    if dtype.kind == "b":
        return lowest.clip(min=0), highest.clip(max=1)
    of_type = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return lowest.clip(min=float(of_type.min)), highest.clip(max=float(of_type.max))


class Codecs:
    """Holds all that is needed to check the requests to one policy."""

    def __init__(self, description: pb.DescribeResponse) -> None:
        self.observation = ValueCodec(description.observation_space, "observation", True)
        self.action = ValueCodec(description.action_space, "action", False)
        self.taken = ValueCodec(description.action_space, "action in `taken`", False)
        self.mask_size = description.mask_size

    def check_mask(self, mask: Sequence[bool]) -> None:
        if not self.mask_size:
            raise RefusedError(
                "This policy takes no action mask. To train one that does, add `masked: true` to "
                "env.action_space."
            )
        if len(mask) != self.mask_size:
            raise RefusedError(
                f"The mask has {len(mask)} entries, but needs {self.mask_size}: one for each "
                "choice and each bit."
            )


def check_reward(reward: Any) -> float:
    """Returns the reward as a float."""
    try:
        number = float(reward)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= MAX_MAGNITUDE:
        raise RefusedError(
            f"The reward must be a finite number within ±{MAX_MAGNITUDE:g}, not {reward!r:.60}."
        )
    return number


def are_equal(first: Any, second: Any) -> bool:
    """Returns whether two decoded values of one space differ by no more than rounding."""
    if isinstance(first, dict):
        return all(are_equal(part, second[key]) for key, part in first.items())
    if isinstance(first, tuple):
        return all(map(are_equal, first, second))
    if np.asarray(first).dtype.kind != "f":
        return np.array_equal(first, second)
    return bool((np.abs(first - second) <= _ROUNDING * np.abs(second)).all())
