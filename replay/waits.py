"""Says in words why a reader or a writer of a table is waiting, or why it would wait for ever."""

from ..core.units import format_bytes
from .item import Item
from .table import Table


def _bound(table: Table, name: str) -> str:
    if name == "max_bytes":
        return f"max_bytes = {format_bytes(table.config.max_bytes)}"
    if name == "max_items":
        return f"max_items = {table.config.max_items:,}"
    origin = "" if table.config.max_steps else ", as a reader asked"
    return f"max_steps = {table.max_steps:,}{origin}"


def why_writer_waits(table: Table, item: Item) -> str:
    if bound := table.exceeded(table.used, item):
        return f"table {table.name!r} is full ({_bound(table, bound)}) until a reader takes more"
    if table.has_enough:
        return f"table {table.name!r} has its share of steps until a reader takes more"
    if not table.limiter.may_insert(table.reserved.items + 1):
        return f"readers of table {table.name!r} are behind its samples_per_insert"
    return f"other writers of table {table.name!r} were waiting first"


def why_reader_waits(table: Table, count: int, writers: int, lag_drops: int) -> str:
    """`lag_drops` counts what has expired by policy lag since anything was last sampled."""
    queued = table.queued.items
    config = table.config
    if lag_drops:
        return (
            f"table {table.name!r} dropped {lag_drops:,} trajectories for being more than "
            f"max_policy_lag = {config.max_policy_lag} versions behind the weights; "
            "raise it, or have writers fetch weights more often"
        )
    state = f"table {table.name!r} has {queued:,} queued"
    if queued and queued < config.min_size:
        state += f", below its min_size of {config.min_size:,}"
    elif queued and not table.limiter.may_sample(count):
        state += ", but writers are behind its samples_per_insert"
    if out := table.out.items:
        state += f", {out:,} out with readers"
    return f"{state} and {writers:,} writer{'s' * (writers != 1)}"


def why_batch_never_fits(table: Table, count: int, bound: str) -> str:
    need = f"A batch of {count:,}"
    if table.config.min_size > count:
        need = f"A min_size of {table.config.min_size:,}"
    held = ""
    if table.queued.items:
        held = (
            f", which is full with {table.queued.items:,} trajectories "
            f"({format_bytes(table.queued.bytes)}, {table.queued.steps:,} steps)"
        )
    return (
        f"{need} can never be drawn from table {table.name!r}{held}. "
        f"Raise its {_bound(table, bound)}, or ask for less."
    )
