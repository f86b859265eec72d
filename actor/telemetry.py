"""What an actor tells replay in its heartbeat, and Prometheus."""

from collections.abc import Callable, Iterable, Iterator

from ..client import Client
from ..client.fleet import HeartbeatSender
from ..core.machine import process_name
from ..core.vitals import ACTOR_ACTIVITIES, Reading, TimeSplit


class ActorTelemetry:
    def __init__(self, client: Client, is_central: bool = False) -> None:
        self._is_central = is_central
        self.name = process_name()
        self.clock = TimeSplit(ACTOR_ACTIVITIES)
        self.env_failures = 0
        self.version = 0
        self.read_server: Callable[[], Iterable[Reading]] = tuple
        """This returns any readings of outside simulators. The first is how many there are."""
        self._heartbeat = HeartbeatSender(client, self.name, self._values)

    @property
    def is_acknowledged(self) -> bool:
        return self._heartbeat.is_acknowledged

    def _values(self) -> dict[str, float]:
        counts = {"steps": self.clock.steps, "env_failures": self.env_failures}
        central = {"central_inference": 1} if self._is_central else {}
        if connected := next(iter(self.read_server()), None):
            counts["simulators"] = int(connected.value or 0)
        return self.clock.recent() | counts | central | {"version": self.version}

    def readings(self) -> Iterator[Reading]:
        yield from self.clock.readings("actor")
        yield Reading("headrace_actor_steps_total", "Environment steps taken.", self.clock.steps)
        yield Reading("headrace_actor_env_failures_total", "Rebuilds.", self.env_failures)
        yield from self.read_server()

    def close(self) -> None:
        self._heartbeat.close()
