"""Prefetches each policy's batches, and has the ranks agree on which to train on next."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping

import torch

from ..agents.spec import RunSpec
from ..core.stopping import POLL_SECONDS, Stop, Stopped
from .batches import HostBatch, RankBatch, make_rank_batch
from .ranks import Ranks
from .sources import Source
from .state import RankState

log = logging.getLogger(__name__)

_VOTE_SECONDS = 0.02


class Prefetcher:
    """A prefetcher holds at most `source.on_device` batches besides the one last taken."""

    def __init__(
        self, source: Source, spec: RunSpec, device: torch.device, on_ready: Callable[[], None]
    ) -> None:
        self._on_ready = on_ready
        self._source = source
        self._spec = spec
        self._device = device
        self._free_slots = threading.Semaphore(source.on_device + 1)
        self._ready: queue.SimpleQueue[RankBatch | Exception] = queue.SimpleQueue()
        self._closed = Stop()
        self._thread = threading.Thread(target=self._run, name="prefetcher", daemon=True)
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        return not self._ready.empty()

    def take(self, seconds: float) -> RankBatch | None:
        try:
            batch = self._ready.get(timeout=seconds)
        except queue.Empty:
            return None
        if isinstance(batch, Exception):
            raise batch
        return batch

    def fail(self, error: Exception) -> None:
        """Ends the wait for a batch that will never come. Any thread may call it."""
        self._ready.put(error)
        self._on_ready()

    def release(self) -> None:
        """Frees the slot of the batch that was last taken, so that another is fetched."""
        self._free_slots.release()

    def _run(self) -> None:
        device = self._device
        stream = None
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # a new thread starts on GPU 0
                stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            with contextlib.closing(self._source), contextlib.suppress(Stopped):
                while not self._closed:
                    if self._free_slots.acquire(timeout=POLL_SECONDS):
                        self._ready.put(self._upload(self._source.fetch(self._closed), stream))
                        self._on_ready()
        except Exception as error:
            self.fail(error)

    def _upload(self, fetched: HostBatch, stream: "torch.cuda.Stream | None") -> RankBatch:
        if stream is None:
            return make_rank_batch(fetched, self._spec, self._device)
        with torch.cuda.stream(stream):
            batch = make_rank_batch(fetched, self._spec, self._device)
        stream.synchronize()
        return batch

    def close(self) -> None:
        self._closed.request("closed")
        self._free_slots.release()
        self._thread.join(timeout=2)


class StragglerBarrier:
    """Ranks with data wait a while for those without, but not again for one that stays starved.

    Slow actors fill the ranks' batches one after another, which is not starvation. So the wait
    restarts whenever a rank gets a batch, and lasts at least twice as long as this rank's own batch
    took to arrive.
    """

    def __init__(self, ranks: Ranks, patience_seconds: float) -> None:
        self._ranks = ranks
        self._patience = patience_seconds
        self.starved: set[int] = set()
        self._last_start = time.monotonic()

    def wait(
        self,
        take: Callable[[float], RankBatch | None],
        is_exhausted: Callable[[], bool] = lambda: False,
    ) -> tuple[RankBatch | None, list[int]]:
        """Returns this rank's batch, and how many trajectories each rank has.

        `is_exhausted` returns true when no more data is on its way to this rank. The other ranks
        then do not wait for it.
        """
        ranks = self._ranks
        batch = None
        patience = math.inf
        missing = set(range(ranks.size))
        since = time.monotonic()
        while True:
            if batch is None and (batch := take(0 if ranks.rank in self.starved else POLL_SECONDS)):
                since = time.monotonic()
                patience = max(self._patience, 2 * (since - self._last_start))
            gives_up = (time.monotonic() - since >= patience) if batch else is_exhausted()
            # A vote is one integer, so it carries the batch's size above a bit for giving up.
            votes = ranks.vote(2 * (len(batch.trajectories) if batch else 0) + gives_up)
            sizes = [vote // 2 for vote in votes]
            missing_before = missing
            missing = {rank for rank, vote in enumerate(votes) if not vote}
            if missing != missing_before:
                since = time.monotonic()
            if any(sizes) and (missing <= self.starved or all(vote % 2 for vote in votes if vote)):
                break
        if ranks.rank == 0 and missing - self.starved:
            log.warning(
                "Going on without rank %s, which has no data. Check its link to replay, or if "
                "actors are slow, raise learner.straggler_seconds.",
                ", ".join(map(str, sorted(missing))),
            )
        self.starved = missing
        self._last_start = time.monotonic()
        return batch, sizes


class Feeds:
    """The feeds train each policy whenever it has a batch, since data comes at different rates.

    Taking the policies in turn would leave actors waiting at a full table while another is empty.
    """

    def __init__(self, state: RankState, sources: Mapping[str, Source]) -> None:
        self.sources = sources
        self.first = next(iter(sources.values()))
        """The first source answers questions about the whole run, as any of them could."""
        self._ranks = state.ranks
        self._barrier = StragglerBarrier(state.ranks, self.first.patience_seconds)
        self._arrived = threading.Event()
        self._order = list(sources)
        """The policy that has waited longest comes first."""
        specs = state.spec.policies
        self.prefetchers = {
            name: Prefetcher(source, specs[name], state.models.device, self._arrived.set)
            for name, source in sources.items()
        }

    def wait(self) -> tuple[str, RankBatch | None, list[int]]:
        """Returns the policy to train, this rank's batch, and each rank's trajectory count."""
        name = self._choose_policy() if len(self._order) > 1 else self._order[0]
        take = self.prefetchers[name].take
        batch, sizes = self._barrier.wait(take, self.sources[name].is_exhausted)
        return name, batch, sizes

    def fail(self, error: Exception) -> None:
        """Ends the wait for a batch that will never come. Any thread may call it."""
        for prefetcher in self.prefetchers.values():
            prefetcher.fail(error)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for prefetcher in self.prefetchers.values():
                stack.callback(prefetcher.close)

    def _choose_policy(self) -> str:
        """Returns a policy that all ranks have a batch for or, after a while, that any rank has."""
        ranks = self._ranks
        deadline = time.monotonic() + self.first.patience_seconds
        while True:
            self._arrived.clear()
            ranks.vote()  # this raises if any rank was asked to stop
            own_ready = [name for name in self._order if self.prefetchers[name].is_ready]
            ready, are_late = zip(
                *ranks.all_gather((own_ready, time.monotonic() > deadline)), strict=True
            )
            awaited = [
                names for rank, names in enumerate(ready) if rank not in self._barrier.starved
            ]
            for name in self._order:
                is_agreed = any(are_late) or all(name in names for names in awaited)
                if is_agreed and any(name in names for names in ready):
                    self._order.remove(name)
                    self._order.append(name)
                    return name
            self._arrived.wait(_VOTE_SECONDS if ranks.size > 1 else POLL_SECONDS)
