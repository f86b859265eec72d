"""Internal: tells a table's ledger of the trajectories that a process dropped before sending."""

import contextlib
import itertools
import threading
import uuid
from collections import Counter

from ..core.errors import HeadraceError
from ..core.protocol import FORMER_PRODUCERS
from ..proto import replay_pb2 as pb
from .blocking import Client
from .deadline import Deadline, run
from .shards import CALL_ERRORS

_PERIOD_SECONDS = 0.5
_CALL_SECONDS = 1.0
_MAX_NAMES = 8192
"""While replay is away, drops are kept apart for this many producers. Others share one name."""
_NAMES_PER_REQUEST = 400
"""This many of the longest names still fit in a request."""


class UnsentCounter:
    """Sends counts of drops from a background thread, and keeps them while replay is away."""

    def __init__(self, client: Client, table: str) -> None:
        self.total = 0
        self._shards = client.connection.shards
        self._request = pb.CountUnsentRequest(table=table, sender_id=uuid.uuid4().hex)
        """The request keeps its counts until a server has answered, and is sent again unchanged."""
        self._counts: Counter[str] = Counter()
        self._turn = 0
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, name="unsent", daemon=True)
        self._thread.start()

    def add(self, producer: str) -> None:
        """Counts one dropped trajectory. Any thread may call this."""
        with self._lock:
            has_room = producer in self._counts or len(self._counts) < _MAX_NAMES
            self._counts[producer if has_room else FORMER_PRODUCERS] += 1
            self.total += 1

    def _keep_sending(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed.wait(_PERIOD_SECONDS)
            with contextlib.suppress(HeadraceError, *CALL_ERRORS):  # the writer reports refusals
                while self._request.counts or self._fill_request():
                    run(self._send())
                    self._request.counts.clear()

    def _fill_request(self) -> bool:
        with self._lock:
            for name in list(itertools.islice(self._counts, _NAMES_PER_REQUEST)):
                self._request.counts[name] = self._counts.pop(name)
        self._request.number += 1
        return bool(self._request.counts)

    async def _send(self) -> None:
        """Sends the request to one shard, and after a failure to the next."""
        shards = await self._shards.resolved(Deadline(_CALL_SECONDS), "a server")
        shard = shards[self._turn % len(shards)]
        try:
            await shard.stub.CountUnsent(
                self._request, metadata=shard.metadata, timeout=_CALL_SECONDS
            )
        except CALL_ERRORS:
            self._turn += 1
            raise

    def close(self) -> None:
        """Makes one last attempt to send what is left."""
        self._closed.set()
        self._thread.join(_CALL_SECONDS)
