"""Writes each update's metrics to metrics.jsonl and to TensorBoard."""

import json
import math
import socket
import struct
import time
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from ...core.files import append_bytes, append_line, unused_name
from ...runs.folder import EVENTS, METRICS, set_aside_undone
from ...runs.progress import Counters
from .hook import Hook, Metrics


class MetricsLog(Hook):
    """Frames TensorBoard's records itself, since tensorboardX syncs the disk for each flush."""

    def __init__(self, folder: Path, counters: Counters) -> None:
        """A resumed run goes on from `counters`, and what was logged after them is set aside."""
        set_aside_undone(folder, counters.steps, counters.updates)
        self._lines = folder / METRICS
        self._lines.touch()
        name = f"{EVENTS}{int(time.time())}.{socket.gethostname()}"
        self._events = unused_name(folder.resolve() / name)
        self._add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        restart = SessionLog(status=SessionLog.START)
        self._add_event(Event(step=counters.steps + 1, wall_time=time.time(), session_log=restart))

    def after_update(self, metrics: Metrics) -> None:
        steps = metrics["steps"]
        values = {name: value for name, value in metrics.items() if name != "steps"}
        values = {k: v if v is not None and math.isfinite(v) else None for k, v in values.items()}
        append_line(self._lines, json.dumps({"steps": steps, **values}))
        event = Event(step=steps, wall_time=time.time())
        for name, value in values.items():
            if value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        self._add_event(event)

    def _add_event(self, event: Any) -> None:
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        checked = (part + struct.pack("<I", masked_crc32c(part)) for part in (length, data))
        append_bytes(self._events, b"".join(checked))
