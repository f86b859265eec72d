"""Each policy's batches, and the ranks' agreement on which policy the next update is for."""

import contextlib
import threading
import time
from collections.abc import Mapping

from ...core.stopping import POLL_SECONDS
from ..distributed.barrier import StragglerBarrier
from ..state import RankState
from .batch import RankBatch
from .prefetcher import Prefetcher
from .source import Source

_VOTE_SECONDS = 0.02


class Feeds:
    """Policies get their data at different rates, so each is trained when it has a batch.

    To take them in turn would leave actors waiting at a full table, with another one empty.
    """

    def __init__(self, state: RankState, sources: Mapping[str, Source]) -> None:
        self.sources = sources
        self.first = next(iter(sources.values()))
        """It speaks for the whole run, as any other could."""
        self._ranks = state.ranks
        self._barrier = StragglerBarrier(state.ranks, self.first.patience_seconds)
        self._arrived = threading.Event()
        self._order = list(sources)
        """The one that has waited longest comes first."""
        specs = state.spec.policies
        self.prefetchers = {
            name: Prefetcher(source, specs[name], state.models.device, self._arrived.set)
            for name, source in sources.items()
        }

    def wait(self) -> tuple[str, RankBatch | None, list[int]]:
        """The policy, this rank's batch, and how many trajectories each rank has."""
        name = self._choose() if len(self._order) > 1 else self._order[0]
        return name, *self._barrier.wait(self.prefetchers[name].take, self.sources[name].is_dry)

    def fail(self, error: Exception) -> None:
        """Ends the wait for a batch that will never come. Any thread may call it."""
        for prefetcher in self.prefetchers.values():
            prefetcher.fail(error)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for prefetcher in self.prefetchers.values():
                stack.callback(prefetcher.close)

    def _choose(self) -> str:
        """One that all ranks have a batch for. After a while, one that any has."""
        ranks = self._ranks
        end = time.monotonic() + self.first.patience_seconds
        while True:
            self._arrived.clear()
            ranks.vote()  # which heeds a request to stop
            mine = [name for name in self._order if self.prefetchers[name].is_ready]
            ready, are_late = zip(*ranks.all_gather((mine, time.monotonic() > end)), strict=True)
            awaited = [own for rank, own in enumerate(ready) if rank not in self._barrier.starved]
            for name in self._order:
                is_agreed = any(are_late) or all(name in own for own in awaited)
                if is_agreed and any(name in own for own in ready):
                    self._order.remove(name)
                    self._order.append(name)
                    return name
            self._arrived.wait(_VOTE_SECONDS if ranks.size > 1 else POLL_SECONDS)
