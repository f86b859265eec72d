"""The load on the machine: memory for the budget, and a descriptor for each connection."""

import contextlib

from ..core.errors import ConfigError
from ..core.machine import usable_memory
from ..core.system import raise_file_limit
from ..core.units import format_bytes
from .config import ReplayConfig

_BYTES_BESIDE_BUDGET, _BUDGET_FACTOR = 110_000_000, 1.1
"""The bound of docs/replay.md, with no connections and no weights."""


def check_budget_fits(config: ReplayConfig) -> None:
    budget = sum(table.max_bytes for table in config.all_tables.values())
    limit = usable_memory()
    if (needed := _BYTES_BESIDE_BUDGET + _BUDGET_FACTOR * budget) > limit:
        most = max(0, limit - _BYTES_BESIDE_BUDGET) / _BUDGET_FACTOR
        raise ConfigError(
            f"A replay budget of {format_bytes(budget)} needs {format_bytes(needed)} of memory, "
            f"and this container or machine has {format_bytes(limit)}. Raise that limit, or set "
            f"replay.max_bytes below {format_bytes(most)}."
        )


def allow_many_connections() -> None:
    """Raises the limit on open files.

    Each takes a descriptor, and the usual soft limit of 1,024 is far below `max_streams`.
    """
    with contextlib.suppress(ValueError, OSError):
        raise_file_limit()
