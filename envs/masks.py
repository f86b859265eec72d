"""Action masks, from the forms that environments give them in to one array for each head."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..core.spaces import Layout, mask_name
from .failures import MismatchError
from .layout import maskable_heads
from .vector import Array, Arrays

MASK_KEY = "action_mask"


class MaskReader:
    def __init__(self, layout: Layout, name: str = "action") -> None:
        self._name = name
        self._type = layout.type
        self._inner = {c.key: MaskReader(c, f"{name}.{c.key}") for c in layout.children}
        self._sizes = {mask_name(n): head.size for n, head in maskable_heads(layout).items()}
        heads = maskable_heads(layout)
        self._choices = [mask_name(n) for n, head in heads.items() if head.kind == "choice"]
        self._width = sum(self._sizes.values())

    def by_head(self, masks: Iterable[Any]) -> Arrays:
        rows = np.stack([self.flatten(mask) for mask in masks])
        ends = np.cumsum(list(self._sizes.values()))
        by_head = dict(zip(self._sizes, np.split(rows, ends[:-1], axis=1), strict=True))
        for name in self._choices:  # one must be taken, so a mask that forbids all forbids none
            by_head[name] |= ~by_head[name].any(1, keepdims=True)
        return by_head

    def flatten(self, mask: Any) -> Array:
        if mask is None or not self._width:
            return np.ones(self._width, np.bool_)
        if self._type == "Tuple" and _is_nested(mask) and len(mask) == len(self._inner):
            mask = dict(enumerate(mask))
        if isinstance(mask, Mapping):
            for key in mask.keys() - self._inner.keys():
                raise MismatchError(f"The action mask has {key!r}, which {self._name!r} lacks.")
            return np.concatenate([inner.flatten(mask.get(k)) for k, inner in self._inner.items()])
        flat = _joined(mask)
        if len(flat) != self._width:
            raise MismatchError(
                f"The action mask for {self._name!r} has {len(flat)} entries, but needs "
                f"{self._width}: one for each choice and each bit."
            )
        return flat


def _is_nested(mask: Any) -> bool:
    return isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))


def _joined(mask: Any) -> Array:
    if _is_nested(mask):  # MultiDiscrete's entries may differ in size
        return np.concatenate([_joined(inner) for inner in mask])
    return np.asarray(mask, np.bool_).ravel()
