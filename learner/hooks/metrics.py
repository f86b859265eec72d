"""Writes each update's metrics to metrics.jsonl and to TensorBoard."""

import json
import math
import time
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from ...core.files import append_line, naming
from ...runs.folder import METRICS, set_aside_undone
from ...runs.progress import Counters
from .hook import Hook, Metrics


class MetricsLog(Hook):
    """Uses tensorboardX's plain file writer: the usual one needs a multiprocessing queue."""

    def __init__(self, folder: Path, counters: Counters) -> None:
        """A resumed run goes on from `counters`, and what was logged after them is set aside."""
        set_aside_undone(folder, counters.steps, counters.updates)
        self._lines = folder / METRICS
        self._lines.touch()
        self._prefix = folder.resolve() / "events"
        restart = SessionLog(status=SessionLog.START)
        with naming(self._prefix):
            self._events = EventsWriter(str(self._prefix))
            self._events.write_event(
                Event(step=counters.steps + 1, wall_time=time.time(), session_log=restart)
            )

    def after_update(self, metrics: Metrics) -> None:
        steps = metrics["steps"]
        values = {name: value for name, value in metrics.items() if name != "steps"}
        values = {k: v if v is not None and math.isfinite(v) else None for k, v in values.items()}
        append_line(self._lines, json.dumps({"steps": steps, **values}))
        event = Event(step=steps, wall_time=time.time())
        for name, value in values.items():
            if value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        with naming(self._prefix):
            self._events.write_event(event)
            self._events.flush()

    def close(self, reason: str) -> None:
        with naming(self._prefix):
            self._events.close()
