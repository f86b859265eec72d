"""The latest heartbeat of each actor and rank, kept for whoever asks."""

import math
from collections.abc import Callable

from ..core.errors import RefusedError
from ..core.limits import MAX_HEARTBEAT_BYTES, SILENT_SECONDS
from ..core.signature import check_name
from ..proto import replay_pb2 as pb

_FORGOTTEN_SECONDS = 120.0


class Heartbeats:
    """At most `most` of each role, so that no crowd of actors can push out a rank."""

    def __init__(self, most: int, clock: Callable[[], float]) -> None:
        self._most = most
        self._clock = clock
        self._by_role: dict[bool, dict[str, tuple[float, bytes]]] = {False: {}, True: {}}

    def hear(self, beat: pb.Heartbeat) -> None:
        check_name("A heartbeat's name", beat.name)
        if beat.ByteSize() > MAX_HEARTBEAT_BYTES:
            raise RefusedError(f"A heartbeat may be {MAX_HEARTBEAT_BYTES:,} bytes at most.")
        if not all(map(math.isfinite, beat.values.values())):
            raise RefusedError("A heartbeat's values must be finite.")
        known = self._by_role[beat.is_rank]
        known.pop(beat.name, None)  # so that they stay in order of age
        if not beat.is_leaving:
            known[beat.name] = (self._clock(), beat.SerializeToString())
        if len(known) > self._most:
            del known[next(iter(known))]

    def recent(self) -> list[pb.Heartbeat]:
        beats = []
        now = self._clock()
        for known in self._by_role.values():
            for heard, data in known.values():
                if now - heard < _FORGOTTEN_SECONDS:
                    beats.append(pb.Heartbeat.FromString(data))
                    beats[-1].age_seconds = now - heard
        return beats

    def count_actors(self) -> tuple[int, int]:
        """How many are active, and how many silent."""
        ages = [self._clock() - heard for heard, _ in self._by_role[False].values()]
        active = sum(age < SILENT_SECONDS for age in ages)
        return active, sum(age < _FORGOTTEN_SECONDS for age in ages) - active
