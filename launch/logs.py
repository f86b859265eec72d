"""A process's log: plain or JSON lines on stderr, with repeats counted."""

import contextlib
import datetime
import json
import logging
import sys
from collections import Counter

from ..core.credentials import mask
from .parent_watch import ParentWatch

LONGEST_TEXT = 50_000
_MOST_COUNTED = 1024


class Log(logging.Handler):
    """The handler of a process's log.

    A warning is shown the 1st, 10th, 100th... time. Those with one `kind` count as the same.

    A record with a `once` key is one that several children may have. The launcher shows it once.
    """

    def __init__(self, parent: ParentWatch | None) -> None:
        super().__init__()
        self.json_role = ""
        """Lines are JSON if it is set."""
        self._parent = parent
        self._counts: Counter[str] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        count = 1
        if record.levelno == logging.WARNING:
            if len(self._counts) > _MOST_COUNTED:
                self._counts.clear()
            self._counts[key := getattr(record, "kind", text)] += 1
            if str(count := self._counts[key]).rstrip("0") != "1":
                return
        if self._parent and (once := getattr(record, "once", None)):
            self._parent.send("once", {"key": once, "text": text[-LONGEST_TEXT:]})
        else:
            self.write(record.levelname.lower(), text, count)

    def write(self, level: str, text: str, count: int = 1) -> None:
        text = mask(text)
        if self.json_role:
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
            line = {"time": now, "level": level, "role": self.json_role, "message": text}
            text = json.dumps(line | {"count": count})
        elif count > 1:
            text += f" ({count:,} times so far)"
        with contextlib.suppress(OSError):  # stderr is looked up anew: a live display replaces it
            print(text, file=sys.stderr, flush=True)
