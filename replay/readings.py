"""The server's metrics. Labels are table names from its own settings, and fixed words."""

from collections.abc import Iterator

from ..core.limits import fill_of
from ..core.vitals import Reading
from .ledger import DROP_REASONS
from .state import State

_TABLE_FIGURES = {
    "accepted_total": "Trajectories accepted.",
    "delivered_total": "Trajectories acknowledged by a reader.",
    "queued": "Trajectories waiting.",
    "out_with_readers": "Trajectories sent and not yet acknowledged.",
    "used_bytes": "What counts against the budget.",
    "max_bytes": "The budget.",
}


def readings(state: State) -> Iterator[Reading]:
    for name, table in state.stats().tables.items():
        labels = {"table": name}
        for figure, meaning in _TABLE_FIGURES.items():
            value = getattr(table, figure.removesuffix("_total"))
            yield Reading(f"headrace_table_{figure}", meaning, value, labels)
        yield Reading("headrace_table_fill_ratio", "Of its tightest bound.", fill_of(table), labels)
        for reason in DROP_REASONS:  # all from 0, or `rate` would miss the first drops
            dropped = table.dropped.get(reason, 0)
            both = labels | {"reason": reason}
            yield Reading("headrace_table_dropped_total", "Trajectories dropped.", dropped, both)
    for kind, count in zip(("active", "silent"), state.heartbeats.count_actors(), strict=True):
        yield Reading("headrace_actors", "By their heartbeats.", count, {"state": kind})
    yield Reading("headrace_run_finished", "1 if the weights are final.", state.is_finished)
