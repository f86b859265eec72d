"""Writes each update's metrics to metrics.jsonl and to TensorBoard."""

import json
import math
import time
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from ...runs.folder import METRICS, set_aside_undone
from .hook import Hook, Metrics


class MetricsLog(Hook):
    """Uses tensorboardX's plain file writer: the usual one needs a multiprocessing queue."""

    def __init__(self, folder: Path, steps: int) -> None:
        """A resumed run goes on from `steps`, and what was logged after them is set aside."""
        set_aside_undone(folder, steps)
        self._lines = (folder / METRICS).open("a", encoding="utf-8", buffering=1)
        self._events = EventsWriter(str(folder.resolve() / "events"))
        restart = SessionLog(status=SessionLog.START)
        self._events.write_event(Event(step=steps + 1, wall_time=time.time(), session_log=restart))

    def after_update(self, metrics: Metrics) -> None:
        steps = metrics["steps"]
        values = {name: value for name, value in metrics.items() if name != "steps"}
        values = {k: v if v is not None and math.isfinite(v) else None for k, v in values.items()}
        self._lines.write(json.dumps({"steps": steps, **values}) + "\n")
        event = Event(step=steps, wall_time=time.time())
        for name, value in values.items():
            if value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        self._events.write_event(event)
        self._events.flush()

    def close(self, reason: str) -> None:
        self._lines.close()
        self._events.close()
