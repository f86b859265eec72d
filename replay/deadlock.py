"""Explains why a writer or a reader waits, and finds the waits that could never end."""

from collections.abc import Iterable

from ..core.errors import RefusedError, format_bytes
from .ledger import Item
from .streams import ReaderStream
from .table import Table

_HUGE = 2**64


class DeadlockCheck:
    """Detects a table that fills up before it can serve its reader a batch.

    The argument `offer` is always the offer that is next in line for credit, if there is one.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._overflows = 0
        """The offers that found the table full while a reader waited, since the last draw."""
        self._smallest_size = self._fewest_steps = _HUGE

    def check_batch_size(self, size: int) -> None:
        """Refuses a batch size that `max_items` or the ratio limiter rules out in advance."""
        table = self._table
        table.limiter.check_batch(size)
        limit = table.config.sample_limit
        if limit and table.config.max_items and size > limit * table.config.max_items:
            raise RefusedError(why_batch_never_fits(table, size, "max_items"))

    def note_grant(self, item: Item, overflowed: bool) -> None:
        self._overflows += overflowed
        self._smallest_size = min(self._smallest_size, item.size)
        self._fewest_steps = min(self._fewest_steps, item.steps)

    def note_reader_served(self) -> None:
        self._overflows = 0

    def is_held_by_readers(self, offer: Item | None) -> bool:
        """Returns true if the table is full, yet has nothing queued because readers hold it."""
        is_full = bool(self._blocking_bound(offer) or self._overflows)
        return is_full and not self._table.queued.items

    def impossible_bound(
        self, reader: ReaderStream, readers: Iterable[ReaderStream], offer: Item | None
    ) -> str:
        """Returns the bound that keeps the table from ever holding this reader's batch, or ""."""
        table = self._table
        if table.leased.items:
            return ""
        if self._overflows >= reader.batch_size:  # a few overflows may be just one large item
            bound = table.bound_below(reader.needs(), self._smallest_size, self._fewest_steps)
            self._overflows = 0
            self._smallest_size = self._fewest_steps = _HUGE
            return bound
        # The offer waits for the reader to free room, and the reader waits for the offer.
        bound = self._blocking_bound(offer)
        return bound if bound and all(r.batch_size >= reader.batch_size for r in readers) else ""

    def _blocking_bound(self, offer: Item | None) -> str:
        """Returns the bound that blocks `offer` while no other item is on its way in, or ""."""
        table = self._table
        if table.config.full_policy != "block" or table.reserved.items or offer is None:
            return ""
        return table.exceeded(table.used, offer)


def why_writer_waits(table: Table, item: Item) -> str:
    if bound := table.exceeded(table.used, item):
        limit = _describe_bound(table, bound)
        return f"table {table.name!r} is full ({limit}) until a reader takes more"
    if table.is_at_step_share:
        return f"table {table.name!r} has its share of steps until a reader takes more"
    if not table.limiter.may_insert(table.reserved.items + 1):
        return f"readers of table {table.name!r} are behind its samples_per_insert"
    return f"other writers of table {table.name!r} were waiting first"


def why_reader_waits(table: Table, count: int, writers: int, lag_drops: int) -> str:
    """Returns the reason in words. `lag_drops` counts drops for policy lag since the last draw."""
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
    if leased := table.leased.items:
        state += f", {leased:,} out with readers"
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
        f"Raise its {_describe_bound(table, bound)}, or ask for less."
    )


def _describe_bound(table: Table, name: str) -> str:
    if name == "max_bytes":
        return f"max_bytes = {format_bytes(table.config.max_bytes)}"
    if name == "max_items":
        return f"max_items = {table.config.max_items:,}"
    origin = "" if table.config.max_steps else ", as a reader asked"
    return f"max_steps = {table.max_steps:,}{origin}"
