"""Decides from the held-out loss when to lower the learning rate, and when to stop training."""

from dataclasses import dataclass

_PATIENCE = 3
_RATE_CUT = 0.25
_MAX_CUTS = 3
_MIN_FALL = 0.01
"""A loss must fall by this much to count, or by this share of itself if it is within 1 of 0."""
_NEGLIGIBLE_FALL = 1e-4


@dataclass
class Plateau:
    """Each time the loss stops falling, the rate is cut. After the last cut, training is over."""

    lowest: float | None = None
    to_beat: float | None = None
    """The next loss counts as a fall if it is below this."""
    stale: int = 0
    """This many losses in a row were no fall."""
    count: int = 0
    """The loss has stopped falling this many times."""

    @property
    def rate_factor(self) -> float:
        return _RATE_CUT ** min(self.count, _MAX_CUTS)

    @property
    def is_final(self) -> bool:
        return self.count > _MAX_CUTS

    def note(self, loss: float) -> bool:
        """Takes a new loss, and returns whether the loss has now stopped falling."""
        self.stale += 1
        if self.lowest is None or loss < self.lowest:
            self.lowest = loss
        if self.to_beat is None or loss < self.to_beat:
            self.to_beat = loss - max(_NEGLIGIBLE_FALL, _MIN_FALL * min(1, abs(loss)))
            self.stale = 0
        if self.stale < _PATIENCE:
            return False
        self.stale = 0
        self.count += 1
        return True
