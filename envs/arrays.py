"""Moves values between NumPy and the array libraries of simulators, such as torch and JAX.

It imports torch only for an array that is on a GPU, so that an actor can do without it.
"""

import importlib
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.codec import Array

_DLPACK_CPU = 1


def is_tensor(values: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(values, torch.Tensor)


def to_numpy(values: Any) -> Array:
    """Returns the values as a NumPy array, which may share their memory."""
    if isinstance(values, np.ndarray):
        return values
    if not is_tensor(values):
        return np.array(values)  # a view of a JAX array would be read-only
    values = values.detach().cpu()
    is_bfloat16 = values.dtype == sys.modules["torch"].bfloat16  # NumPy has no such type
    return np.asarray((values.float() if is_bfloat16 else values).numpy())


def without_copying(values: Any) -> Any:
    """Returns a tensor for a tensor or for any array on a GPU, and otherwise a NumPy array."""
    if is_tensor(values):
        return values.detach()
    if hasattr(values, "__dlpack_device__") and values.__dlpack_device__()[0] != _DLPACK_CPU:
        return importlib.import_module("torch").from_dlpack(values)
    return to_numpy(values)


def like(values: Any, example: Any) -> Any:
    """Returns the values in the library of `example`, and on its device."""
    if is_tensor(example):
        return sys.modules["torch"].as_tensor(values, device=example.device)
    if isinstance(example, np.ndarray) or not hasattr(example, "__array_namespace__"):
        return to_numpy(values)
    return example.__array_namespace__().asarray(values)


def copy_of(values: Any) -> Any:
    return values.clone() if is_tensor(values) else values.copy()


def empty_like(values: Any) -> Any:
    return values.new_empty(values.shape) if is_tensor(values) else np.empty_like(values)


def join_last_axis(parts: Sequence[Any]) -> Any:
    return (sys.modules["torch"] if is_tensor(parts[0]) else np).concatenate(parts, -1)


def push_frame(stacks: Any, frames: Any) -> Any:
    """Returns the stacks without their oldest frames, and with these last on the last axis."""
    size = frames.shape[-1]
    # One shift of the whole array is many times quicker than joining a few bytes for each pixel.
    pushed = (sys.modules["torch"] if is_tensor(stacks) else np).roll(stacks, -size)
    pushed[..., -size:] = frames
    return pushed


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `change` to each array in nested dicts and tuples."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(change, inner) for key, inner in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_leaves(change, inner) for inner in tree)
    return change(tree)


def row_of(batch: Any, index: int) -> Any:
    """Returns one copy's value from a batch of arrays in nested dicts and tuples."""
    return map_leaves(operator.itemgetter(index), batch)


def leaves_of(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Mapping | tuple):
        for inner in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves_of(inner)
    else:
        yield tree
