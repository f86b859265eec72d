"""How long a link's round trip is, at most."""

import math
import time


class RoundTrip:
    """The quickest that an offer has been given credit."""

    def __init__(self) -> None:
        self.seconds = 0.0
        """0 until there has been an answer."""
        self._offered_at = math.inf
        self._bytes_offered = self._credit_before = 0

    def begin_stream(self) -> None:
        self._offered_at = math.inf
        self._bytes_offered = 0

    def note_offers(self, size: int) -> None:
        if size and math.isinf(self._offered_at):
            self._offered_at = time.monotonic()
            self._credit_before = self._bytes_offered
        self._bytes_offered += size

    def note_credit(self, credit: int) -> None:
        if credit > self._credit_before and math.isfinite(self._offered_at):
            self.seconds = min(self.seconds or math.inf, time.monotonic() - self._offered_at)
            self._offered_at = math.inf
