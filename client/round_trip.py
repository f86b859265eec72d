"""How long a link's round trip is, at most."""

import math
import time


class RoundTrip:
    """The quickest that the server has answered for bytes that it was told of."""

    def __init__(self) -> None:
        self.seconds = math.inf
        self._asked_at = math.inf
        self._asked = self._asked_before = 0

    def begin_stream(self) -> None:
        self._asked_at = math.inf
        self._asked = 0

    def note_request(self, size: int) -> None:
        if size and math.isinf(self._asked_at):
            self._asked_at = time.monotonic()
            self._asked_before = self._asked
        self._asked += size

    def note_answer(self, total: int) -> None:
        """`total` counts from the start of the stream."""
        if total > self._asked_before and math.isfinite(self._asked_at):
            self.seconds = min(self.seconds, time.monotonic() - self._asked_at)
            self._asked_at = math.inf
