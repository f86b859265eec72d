"""Watches the queue and reports progress, also while one long update runs."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from ..client import Client, HeadraceError
from ..policy.spec import TABLE
from .progress import Progress

_PERIOD_SECONDS = 0.5


class Monitor:
    def __init__(self, client: Client, report: Callable[[Progress], None]) -> None:
        self.progress = Progress()
        self._client, self._report = client, report
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="monitor", daemon=True)
        self._thread.start()

    def note(self, **values: Any) -> None:
        with self._lock:
            self.progress = dataclasses.replace(self.progress, **values)

    def _watch(self) -> None:
        while not self._closed.wait(_PERIOD_SECONDS):
            # The training loop is the one to report a server that is away.
            with contextlib.suppress(HeadraceError, KeyError):
                table = self._client.stats(timeout=_PERIOD_SECONDS)[TABLE]
                fill = max(
                    used / bound
                    for used, bound in (
                        (table.used_bytes, table.max_bytes),
                        (table.used_steps, table.max_steps),
                        (table.used_items, table.max_items),
                    )
                    if bound
                )
                self.note(queue_fill=fill, dropped=sum(table.dropped.values()))
            self._report(self.progress)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._report(self.progress)
