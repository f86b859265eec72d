"""What a process shows of itself to probes and to Prometheus."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Reading(NamedTuple):
    """One sample. It is a counter if its name ends in `_total`, and a gauge otherwise."""

    name: str
    meaning: str
    value: float | None
    labels: Mapping[str, str] = {}


@dataclass
class Vitals:
    read: Callable[[], Iterable[Reading]] = tuple
    """Is called from another thread."""
    is_ready: bool = False
    alive_until: float = math.inf

    @property
    def is_alive(self) -> bool:
        return time.monotonic() < self.alive_until
