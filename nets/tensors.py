"""Named tensors: checks on their shapes, a scan over time, and their storage in safetensors."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.errors import ConfigError

Tensors = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


def check_same_shape(**tensors: Tensor) -> None:
    """Raises unless all have one shape.

    Broadcasting would turn a stray axis into a wrong loss, with no error.
    """
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        found = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"These must have one shape: {found}.")


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor's view as pairs of floats, or any other as it is."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def linear_scan(factors: Tensor, terms: Tensor) -> Tensor:
    """x[t] = factors[t] * x[t - 1] + terms[t], from 0, where time is axis 1.

    Each round doubles the span that a step has summed (Hillis and Steele, 1986).
    """
    check_same_shape(factors=factors, terms=terms)
    span = 1
    while span < terms.shape[1]:
        later = factors[:, span:]
        terms = torch.cat((terms[:, :span], terms[:, span:].addcmul(later, terms[:, :-span])), 1)
        factors = torch.cat((factors[:, :span], later * factors[:, :-span]), 1)
        span *= 2
    return terms


def pack_state(state: Mapping[str, Any]) -> Tensors:
    """Returns a module's state as plain tensors, whatever it holds.

    safetensors takes only dense tensors of some types. All else is stored under `NAME#KIND`.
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
