"""Limits that both sides know. The SDK checks before it sends, and the server checks again."""

from typing import Any

from ..proto import replay_pb2 as pb
from .errors import RefusedError
from .units import format_bytes

MAX_PRIORITY = 1e30
"""Far below the largest float, so that a table's sum of priorities stays finite."""
_UNITS = ("bytes", "steps", "items")
MAX_HEARTBEAT_BYTES = 2048
SILENT_SECONDS = 15.0
"""A member with no heartbeat for this long is silent. They come every 2 s."""


def fill_of(table: Any) -> float:
    """How full a table is, by the tightest of the bounds in its stats."""
    bounds = [(getattr(table, f"used_{unit}"), getattr(table, f"max_{unit}")) for unit in _UNITS]
    return float(max(used / bound for used, bound in bounds if bound))


def check_fits(table: str, limits: pb.WriteLimits, size: int, steps: int) -> None:
    cost = size + limits.item_overhead
    if cost > limits.max_bytes:
        raise RefusedError(
            f"A trajectory of {format_bytes(cost)} ({cost:,} bytes as stored) can never fit table "
            f"{table!r}, which holds {format_bytes(limits.max_bytes)}. Raise the table's max_bytes "
            "(--max-bytes), or write shorter trajectories."
        )
    if 0 < limits.max_steps < steps:
        raise RefusedError(
            f"A trajectory of {steps:,} steps can never fit table {table!r}, which holds "
            f"{limits.max_steps:,}. Raise the table's max_steps, or write shorter trajectories."
        )


def check_integer(what: str, value: int, lowest: int, bits: int = 63) -> None:
    if not hasattr(value, "__index__") or not lowest <= value < 1 << bits:
        raise RefusedError(
            f"{what} must be an integer from {lowest} to 2**{bits}-1, not {value!r}."
        )


def check_offer(steps: int, policy_version: int, priority: float) -> None:
    check_integer("A trajectory's steps", steps, lowest=1, bits=32)
    check_integer("A policy version", policy_version, lowest=0)
    check_priority(priority)


def check_priority(priority: float) -> None:
    if not 0 <= priority <= MAX_PRIORITY:  # false for NaN too
        raise RefusedError(f"A priority must be between 0 and {MAX_PRIORITY:g}, not {priority}.")
