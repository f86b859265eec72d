"""Rank 0 orders episodes through a small queue, so that any number of feeders share the work."""

import concurrent.futures
import contextlib
import functools
import time
from collections.abc import Callable

import numpy as np

from ...agents.plans import ORDERS, TABLE
from ...agents.spec import RunSpec
from ...client import Client, DeadlineError, TableStats, Writer
from ...core.errors import ConfigError
from ...core.retry import retry
from ...core.stopping import POLL_SECONDS, Stop
from ...offline.coverage import Coverage, episode_of

_LOST_AFTER_SECONDS = 3.0
_NEVER = float("inf")


def tables_of(client: Client, seconds: float) -> tuple[TableStats, TableStats]:
    tables = client.stats(timeout=seconds)
    if ORDERS not in tables:
        raise ConfigError("The replay server has no table of orders. Give it this run's YAML file.")
    return tables[TABLE], tables[ORDERS]


def are_all_filled(orders: TableStats) -> bool:
    return bool(orders.accepted) and not orders.used_items


class Dispatcher:
    def __init__(self, client: Client, spec: RunSpec, coverage: Coverage, orders: int) -> None:
        self._client = client
        self._spec = spec
        self._coverage = coverage
        self._orders = orders
        self._closed = Stop()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "orders")
        self._running = self._thread.submit(self._run, client.writer(ORDERS))

    def check(self) -> None:
        if self._running.done():
            self._running.result()

    def _run(self, writer: Writer) -> None:
        """Sends the orders.

        What is still missing when all has gone quiet was lost, and is ordered again.
        """
        spec = self._spec
        assert spec.dataset
        try:
            while True:
                for order in self._coverage.missing(self._orders):
                    row = np.array([[spec.tag, order, episode_of(order, spec.dataset, spec.seed)]])
                    self._retry(functools.partial(writer.put, {"order": row}))
                self._retry(writer.flush)
                self._wait_for_quiet()
        finally:
            with contextlib.suppress(DeadlineError):
                writer.close(timeout=0)

    def _retry(self, call: Callable[..., None]) -> None:
        retry(lambda seconds: call(timeout=seconds), self._closed, report_after=_NEVER)

    def _wait_for_quiet(self) -> None:
        busy_at = time.monotonic()
        while time.monotonic() - busy_at < _LOST_AFTER_SECONDS:
            time.sleep(POLL_SECONDS)
            look = functools.partial(tables_of, self._client)
            if any(table.used_items for table in retry(look, self._closed, 1.0, _NEVER)):
                busy_at = time.monotonic()

    def close(self) -> None:
        self._closed.request("closed")
        self._thread.shutdown()
