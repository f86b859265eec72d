"""What a process shows of itself to probes and to Prometheus."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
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
    _starts: dict[tuple[str, ...], float] = field(default_factory=dict)

    def since_start(self) -> Iterator[Reading]:
        """The readings, with each counter from where it stood at `mark_start`.

        Prometheus takes a fall for a reset to 0, so a restored count would show as a spike.
        """
        for reading in self.read():
            if (start := self._starts.get(_key(reading))) and reading.value is not None:
                reading = reading._replace(value=max(0, reading.value - start))
            yield reading

    def mark_start(self, restored: Iterable[Reading]) -> None:
        self._starts = {_key(r): r.value or 0 for r in restored if r.name.endswith("_total")}

    @property
    def is_alive(self) -> bool:
        return time.monotonic() < self.alive_until


def _key(reading: Reading) -> tuple[str, ...]:
    return (reading.name, *reading.labels.values())
