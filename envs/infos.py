"""The numbers in an episode's last `info`, by flat name."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

MOST_NAMES = 64
_MOST_LEVELS = 4
_LONGEST_NAME = 100

Numbers = dict[str, float]


def numbers_in(info: Any, row: int | None = None) -> Numbers:
    """With `row`, each value is an array over environments, as a vector environment gives it."""
    found = _walk(info, "", row, _MOST_LEVELS) if isinstance(info, Mapping) else ()
    return dict(itertools.islice(found, MOST_NAMES + 1))  # one more lets the learner warn


def _walk(
    group: Mapping[Any, Any], prefix: str, row: int | None, levels: int
) -> Iterator[tuple[str, float]]:
    for key, value in group.items():
        name = f"{prefix}{key}"
        if len(name) > _LONGEST_NAME or not name.isprintable():
            continue
        if row is not None and not _is_in_row(group, str(key), row):
            continue
        if isinstance(value, Mapping):
            yield from _walk(value, f"{name}/", row, levels - 1) if levels > 1 else ()
        elif (number := _as_number(value, row)) is not None:
            yield name, number


def _is_in_row(group: Mapping[Any, Any], key: str, row: int) -> bool:
    """Beside `KEY`, Gymnasium's `_KEY` says which environments gave one."""
    is_flags = key.startswith("_") and key[1:] in group
    return not is_flags and (f"_{key}" not in group or bool(group[f"_{key}"][row]))


def _as_number(value: Any, row: int | None) -> float | None:
    if row is not None and isinstance(value, np.ndarray) and value.ndim and row < len(value):
        value = value[row]
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if not isinstance(value, int | float) or abs(value) > 1e100 or math.isnan(value):
        return None
    return float(value)
