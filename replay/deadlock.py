"""Tells when a table is too full to serve a waiting reader, and when it always will be."""

from collections.abc import Iterable

from ..core.errors import RefusedError
from . import waits
from .item import Item
from .outlet import Outlet
from .table import Table

_HUGE = 2**64


def check_batch_fits(table: Table, size: int) -> None:
    """Refuses a batch that the table's item bounds rule out. `DeadlockCheck` does the rest."""
    table.limiter.check_batch(size)
    limit = table.config.sample_limit
    max_items = table.config.max_items
    if limit and max_items and size > limit * max_items:
        raise RefusedError(waits.why_batch_never_fits(table, size, "max_items"))


class DeadlockCheck:
    """Finds a table that is too full ever to serve its reader.

    `offer` is always the one that is next in line for credit, if there is any.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._overflows = 0
        """Offers that found the table full while a reader waited, since anything was dealt."""
        self._smallest_size = self._fewest_steps = _HUGE

    def note_grant(self, item: Item, overflowed: bool) -> None:
        self._overflows += overflowed
        self._smallest_size = min(self._smallest_size, item.size)
        self._fewest_steps = min(self._fewest_steps, item.steps)

    def note_deal(self) -> None:
        self._overflows = 0

    def is_jammed(self, offer: Item | None) -> bool:
        is_full = bool(self._blocking_bound(offer) or self._overflows)
        return is_full and not self._table.queued.items

    def impossible_bound(
        self, outlet: Outlet, outlets: Iterable[Outlet], offer: Item | None
    ) -> str:
        """The bound that keeps the table from ever holding enough for this reader, if any."""
        table = self._table
        if table.out.items:
            return ""
        if self._overflows >= outlet.batch_size:  # one large item among small ones proves nothing
            bound = table.bound_below(outlet.needs(), self._smallest_size, self._fewest_steps)
            self._overflows = 0
            self._smallest_size = _HUGE
            self._fewest_steps = _HUGE
            return bound
        # The offer waits for the reader, and the reader for the offer.
        bound = self._blocking_bound(offer)
        return bound if bound and all(o.batch_size >= outlet.batch_size for o in outlets) else ""

    def _blocking_bound(self, offer: Item | None) -> str:
        """The bound that holds up the offer under `block`, when nothing is on its way in."""
        table = self._table
        if table.config.full_policy != "block" or table.reserved.items or offer is None:
            return ""
        return table.exceeded(table.used, offer)
