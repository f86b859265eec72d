"""A module's state as plain tensors, whatever it holds, and back again.

safetensors takes only dense tensors of some types. All else is stored under `NAME#KIND`.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.errors import ConfigError
from .tensors import Tensors, as_real


def pack_state(state: Mapping[str, Any]) -> Tensors:
    packed: Tensors = {}
    for name, value in state.items():
        if not isinstance(value, Tensor):
            packed |= _pack_extra(name, value)
        elif value.is_sparse:
            packed[f"{name}#sparse"] = value.to_dense()
        elif value.is_complex():
            packed[f"{name}#complex"] = as_real(value)
        else:
            packed[name] = value
    return packed


def _pack_extra(name: str, value: Any) -> Tensors:
    """What `get_extra_state` gave, as JSON that refers to its tensors."""
    tensors: Tensors = {}

    def describe(inner: Any) -> Any:
        if isinstance(inner, Tensor):
            tensors[key := f"{name}@{len(tensors)}"] = inner
            return {"tensor": key}
        if isinstance(inner, dict):
            return {"dict": [[describe(key), describe(item)] for key, item in inner.items()]}
        if isinstance(inner, list | tuple):
            return {"list" if isinstance(inner, list) else "tuple": [*map(describe, inner)]}
        if inner is None or isinstance(inner, bool | int | float | str):
            return inner
        raise ConfigError(
            f"{name!r} holds a {type(inner).__name__}, which cannot be saved. Have "
            "get_extra_state return only tensors, numbers, text, lists and dicts."
        )

    text = bytearray(json.dumps(describe(value)).encode())
    return {f"{name}#json": torch.frombuffer(text, dtype=torch.uint8), **pack_state(tensors)}


def unpack_state(packed: Tensors) -> dict[str, Any]:
    state: dict[str, Any] = {}
    extras = {}
    for key, value in packed.items():
        match key.rpartition("#"):
            case name, "#", "sparse":
                state[name] = value.to_sparse()
            case name, "#", "complex":
                state[name] = torch.view_as_complex(value)
            case name, "#", "json":
                extras[name] = json.loads(value.numpy().tobytes())
            case _:
                state[key] = value

    def rebuild(inner: Any) -> Any:
        match inner:
            case {"tensor": key}:
                return state.pop(key)
            case {"dict": pairs}:
                return {rebuild(key): rebuild(item) for key, item in pairs}
            case {"list": items}:
                return [*map(rebuild, items)]
            case {"tuple": items}:
                return (*map(rebuild, items),)
        return inner

    rebuilt = {name: rebuild(extra) for name, extra in extras.items()}
    return state | rebuilt
