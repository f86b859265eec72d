"""Internal: the thread by which an actor or a rank tells replay how it is doing."""

import contextlib
import math
import threading
from collections.abc import Callable, Mapping

from ..core.cpu_load import CpuLoad
from ..core.errors import HeadraceError
from ..core.machine import resident_bytes
from .blocking import Client
from .fleet import send_heartbeat

_PERIOD_SECONDS = 2.0
_FAREWELL_SECONDS = 1.0

Values = Mapping[str, float | None]


class HeartbeatSender:
    def __init__(
        self,
        client: Client,
        name: str,
        values: Callable[[], Values],
        warnings: Callable[[], Mapping[str, str]] = dict,
        is_rank: bool = False,
    ) -> None:
        self.is_heard = False
        self._client = client
        self._name = name
        self._is_rank = is_rank
        self._values = values
        self._warnings = warnings
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        load = CpuLoad()
        while True:
            values = {**self._values(), **load.lately(), "memory_bytes": resident_bytes()}
            known = {k: v for k, v in values.items() if v is not None and math.isfinite(v)}
            self.is_heard = self._send(known, 2 * _PERIOD_SECONDS)
            if self._closed.wait(_PERIOD_SECONDS):
                break
        self._send(None, _FAREWELL_SECONDS)

    def _send(self, values: dict[str, float] | None, seconds: float) -> bool:
        with contextlib.suppress(HeadraceError):  # the main thread reports a server that is away
            send_heartbeat(
                self._client, self._name, self._is_rank, values, self._warnings(), seconds
            )
            return True
        return False

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_FAREWELL_SECONDS)
