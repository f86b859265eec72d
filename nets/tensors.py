"""Tensor utilities: a shape check, a scan over time, and packing state for safetensors."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.errors import ConfigError

Tensors = dict[str, Tensor]


def check_same_shape(**tensors: Tensor) -> None:
    """Raises ValueError unless all the tensors have the same shape.

    Broadcasting would silently turn a stray axis into a wrong loss.
    """
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        found = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"These must have one shape: {found}.")


def linear_scan(factors: Tensor, terms: Tensor) -> Tensor:
    """Returns x, where x[t] = factors[t] * x[t - 1] + terms[t] and x[-1] = 0. Time is axis 1.

    This parallel scan (Hillis and Steele, 1986) takes log2(T) rounds, since each round doubles the
    number of steps that every entry has summed.
    """
    check_same_shape(factors=factors, terms=terms)
    span = 1
    while span < terms.shape[1]:
        later = factors[:, span:]
        terms = torch.cat((terms[:, :span], terms[:, span:].addcmul(later, terms[:, :-span])), 1)
        factors = torch.cat((factors[:, :span], later * factors[:, :-span]), 1)
        span *= 2
    return terms


def concatenate(tensors: list[Tensor], axis: int = 0) -> Tensor:
    """Concatenates as `torch.cat` does, but returns a single tensor without copying it."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)


def as_real(tensor: Tensor) -> Tensor:
    """Returns a complex tensor viewed as pairs of floats, and any other tensor unchanged."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def pack_state(state: Mapping[str, Any]) -> Tensors:
    """Converts a state dict to plain tensors that safetensors can store.

    safetensors takes only dense tensors of certain dtypes. Sparse tensors, complex tensors and
    values that are not tensors are converted, and stored under the key `NAME#KIND`.
    """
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
    """Packs a result of `get_extra_state` as JSON, and stores its tensors beside that."""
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
    """Returns the state dict that `pack_state` was given."""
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
