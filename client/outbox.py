"""A writer's bounded buffer, and the spreading of its parcels over shards."""

import asyncio
import logging
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Reversible

from ..core.errors import HeadraceError, RefusedError
from ..core.limits import check_fits
from ..core.units import format_bytes
from ..proto import replay_pb2 as pb
from .deadline import Signal
from .link import close_links
from .results import WriterStats, sum_counts
from .shards import Shard, Shards
from .write_link import Parcel, WriteLink

log = logging.getLogger(__name__)

_MOST_PARCELS = 1024
_LINGER_SECONDS = 0.05
"""Offers wait this long for company, since each round of messages costs both sides."""
_LINGER_PARCELS = 128
_FAILOVER_SECONDS = 5.0
"""How long a broken shard gets to say whether it accepted what it was sent."""


class Outbox:
    """`try_add` and `stats` may be called from any thread, the rest only on the event loop."""

    def __init__(self, shards: Shards, table: str, buffer_bytes: int) -> None:
        self.changed = Signal()
        self.refused: Counter[str] = Counter()
        self.pending = 0
        self.is_closed = False
        self._shards, self._table, self._buffer_bytes = shards, table, buffer_bytes
        self._opening: pb.WriteOpen | None = None
        self._links: dict[Shard, WriteLink] = {}
        self._former_drops: Counter[str] = Counter()
        self._waiting: deque[Parcel] = deque()
        self._limits: list[pb.WriteLimits] = []
        self._accepted = self._pending_bytes = self._new_bytes = self._turn = 0
        self._lock = threading.Lock()
        self._lingering = self._hurrying = False
        self._failure: HeadraceError | None = None
        self._late_refusal: RefusedError | None = None

    def connect(self, opening: pb.WriteOpen) -> None:
        if self._opening is None and not self._failure:
            self._opening, self._loop = opening, asyncio.get_running_loop()
            self._shards.listen(self._follow_shards)

    def start_over(self) -> bool:
        """Forgets the opening and all that followed from it, unless a parcel was ever taken."""
        if self.pending or self._accepted or self.is_closed or self._shards.is_closed:
            return False
        self._shards.forget(self._follow_shards)
        for link in self._links.values():
            link.task.cancel()
        self._opening, self._links, self._limits = None, {}, []
        self._failure = None
        return True

    def _check_usable(self) -> None:
        if self._failure:
            raise type(self._failure)(*self._failure.args)

    def raise_late_refusal(self) -> None:
        """Reports, once, a parcel that was taken and then fell outside new limits."""
        if refusal := self._late_refusal:
            self._late_refusal = None
            raise refusal

    def try_add(self, parcel: Parcel) -> bool:
        """Whether there was room. Raises if the parcel can never be accepted."""
        self._check_usable()
        if not self._limits:
            return False
        for limits in self._limits:
            self._check(parcel, limits)
        size = len(parcel.payload)
        with self._lock:
            full = self._pending_bytes + size > self._buffer_bytes or self.pending >= _MOST_PARCELS
            if full and self.pending:
                return False
            self.pending += 1
            self._pending_bytes += size
            self._new_bytes += size
            self._waiting.append(parcel)
        if not self._hurrying and self._is_filling():
            self._hurrying = True
            self._loop.call_soon_threadsafe(self.hurry)
        elif not self._lingering:
            self._lingering = True
            self._loop.call_soon_threadsafe(
                self._loop.call_later, _LINGER_SECONDS, self._end_linger
            )
        return True

    def _is_filling(self) -> bool:
        return len(self._waiting) >= _LINGER_PARCELS or 2 * self._new_bytes > self._buffer_bytes

    def _end_linger(self) -> None:
        self._lingering = False
        self.hurry()

    def hurry(self) -> None:
        """Lets all that is waiting go to the shards, now or as soon as they have room."""
        self._hurrying, self._new_bytes = True, 0
        self._dispatch()

    def _check(self, parcel: Parcel, limits: pb.WriteLimits) -> None:
        try:
            if parcel.decoded_bytes > limits.max_decoded_bytes:
                raise RefusedError(
                    f"A trajectory of {format_bytes(parcel.decoded_bytes)} is above the "
                    f"{format_bytes(limits.max_decoded_bytes)} that table {self._table!r} lets "
                    "readers decode. Raise its max_decoded_bytes, or write shorter trajectories."
                )
            check_fits(self._table, limits, len(parcel.payload), parcel.offer.steps)
        except RefusedError:
            self.refused["too-large"] += 1
            raise

    def is_flushed(self) -> bool:
        if self.pending:
            self._check_usable()
            self.hurry()
        return not self.pending

    def reasons(self) -> list[str]:
        return [link.waiting_for for link in self._links.values()] or self._shards.unresolved

    def stats(self) -> WriterStats:
        links = list(self._links.values())
        drops = [self._former_drops, *(link.dropped for link in links)]
        reasons = [link.waiting_for for link in links]
        with self._lock:
            accepted, pending = self._accepted, self.pending
        return WriterStats(
            accepted=accepted,
            pending=pending,
            dropped=sum_counts(drops),
            refused=dict(self.refused),
            waiting_for="; ".join(reasons) if pending and all(reasons) else "",
        )

    def _follow_shards(self) -> None:
        assert self._opening
        if self._shards.is_closed:
            if self.pending:
                log.warning("Closed with %d trajectories not accepted by a server.", self.pending)
            self._fail(HeadraceError("The client is closed."))
        for shard in self._links.keys() - set(self._shards.known):
            link = self._links.pop(shard)
            link.task.cancel()
            self._resend(link.parcels)
            self._former_drops += link.dropped
        for shard in self._shards.known:
            if shard not in self._links:
                self._links[shard] = WriteLink(shard, self._opening, self._review, self._settle)
        self._review()

    def _resend(self, parcels: Reversible[Parcel]) -> None:
        self._waiting.extendleft(reversed(parcels))
        self._hurrying = True

    def _fail(self, failure: HeadraceError) -> None:
        self._failure = self._failure or failure
        self.changed.notify()

    def _settle(self, parcels: list[Parcel], accepted: bool = True) -> None:
        size = sum(len(parcel.payload) for parcel in parcels)
        with self._lock:
            self._accepted += accepted * len(parcels)
            self.pending -= len(parcels)
            self._pending_bytes -= size

    def _review(self) -> None:
        """Takes in what the links have learnt."""
        links = self._links.values()
        limits = [link.limits for link in links if link.limits]
        for link in links:
            self._failure = self._failure or link.refusal
            if link.is_stuck() and any(other.is_spare() for other in links):
                link.restart()  # which withdraws its offers
                self._resend(link.take_back(in_doubt_too=False))
            elif link.has_failed and link.parcels:
                silence = time.monotonic() - link.last_heard
                give_up = silence > _FAILOVER_SECONDS and any(other.is_open for other in links)
                self._resend(link.take_back(in_doubt_too=give_up))
        if limits and limits != self._limits:
            self._limits = limits
            self._refuse_what_no_longer_fits()
        self._dispatch()
        self.changed.notify()

    def _refuse_what_no_longer_fits(self) -> None:
        """New limits come with a link's greeting, when it has offered none of its parcels."""
        queues = [(self._waiting, limits) for limits in self._limits]
        queues += [(k.parcels, k.limits) for k in self._links.values() if k.is_open and k.limits]
        for queue, limits in queues:
            for parcel in queue.copy():
                try:
                    self._check(parcel, limits)
                except RefusedError as refusal:
                    queue.remove(parcel)
                    self._settle([parcel], accepted=False)
                    self._late_refusal = refusal

    def _dispatch(self) -> None:
        if not self._hurrying:
            return
        # A shard that is still connecting has a share, or the quickest would get all of a burst.
        hopeful = sum(not link.has_failed for link in self._links.values())
        share = math.ceil(self.pending / max(hopeful, 1))
        links = [link for link in self._links.values() if link.has_room(share)]
        while links and self._waiting:
            link = links[0]
            if len(links) > 1:  # the least busy, and in turn among equals
                self._turn = (self._turn + 1) % len(links)
                link = min(links[self._turn :] + links[: self._turn], key=lambda k: len(k.parcels))
            link.add(self._waiting.popleft())
            if not link.has_room(share):
                links.remove(link)
        self._hurrying = False
        if self._waiting:  # in this order, so that a parcel added meanwhile is never overlooked
            self._hurrying = True

    async def close(self, seconds: float) -> None:
        self.is_closed = True
        self._fail(HeadraceError("The writer is closed."))
        self._shards.forget(self._follow_shards)
        await close_links(self._links.values(), seconds)
