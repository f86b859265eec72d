"""Sees to it that an off-policy checkpoint has a buffer to resume with, or says that it has not."""

import time

from ..client import DeadlineError, HeadraceError
from ..client.fleet import request_snapshots
from ..core.stopping import Stop
from .hooks.warnings import Warnings
from .state import RankState

_KIND = "buffer"
_ANSWER_SECONDS = 5.0
_LONGEST_SECONDS = 600.0


class BufferKeeper:
    def __init__(self, state: RankState, warnings: Warnings, stop: Stop) -> None:
        self._state = state
        self._warnings = warnings
        self._stop = stop

    def save(self) -> None:
        """Waits until each shard has a snapshot to go with the checkpoint that follows.

        A request to stop ends the wait, since the checkpoint is then worth more.
        """
        end = time.monotonic() + _LONGEST_SECONDS
        try:
            while not (self._stop or request_snapshots(self._state.client, _ANSWER_SECONDS)):
                if time.monotonic() > end:
                    raise DeadlineError.after(_LONGEST_SECONDS, "a snapshot")
        except HeadraceError as error:
            if not self._stop:
                self._warnings.note({_KIND: f"A crash would lose the replay buffer: {error}"})
        else:
            self._warnings.note({_KIND: None})

    def note_missing(self) -> None:
        self._warnings.note(
            {
                _KIND: "The replay buffer that goes with this checkpoint is gone: replay has no "
                "snapshot of it. Training goes on once a new one has filled to replay.min_size, "
                "and the return may dip."
            }
        )
