"""A writer's buffer of trajectories, and the choice of a shard for each."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Reversible

from ..core.errors import HeadraceError, RefusedError, format_bytes
from ..core.protocol import check_fits
from ..proto import replay_pb2 as pb
from .deadline import GRACE_SECONDS, ForkedError, Signal
from .link import close_links
from .results import WriterStats, sum_counts
from .shards import Shard, Shards
from .write_link import EncodedItem, WriteLink

log = logging.getLogger(__name__)

_FAILOVER_SECONDS = 5.0
"""A broken shard gets this long to say what it accepted, before that is sent to another."""

_MAX_PENDING = 1024
_DEFAULT_BUFFER_BYTES = 4_000_000
_MAX_BUFFER_BYTES = 64_000_000
_WATCH_SECONDS = 0.25
_LINGER_SECONDS = 0.05
"""Offers wait this long to share a message with others, which saves CPU on both sides."""
_LINGER_ITEMS = 128


class Outbox:
    """The trajectories that a writer holds until a server accepts them.

    `may_send_raw`, `spare_buffer`, `try_add` and `stats` may be called from any thread, and the
    rest only on the event loop.
    """

    def __init__(self, shards: Shards, table: str, buffer_bytes: int | None) -> None:
        self.changed = Signal()
        self.refused: Counter[str] = Counter()
        self.pending = 0
        self.is_closed = False
        self._shards = shards
        self._table = table
        self._is_sized_by_link = buffer_bytes is None
        self._buffer_bytes = _DEFAULT_BUFFER_BYTES if buffer_bytes is None else buffer_bytes
        self._opening: pb.WriteOpen | None = None
        self._router = _Router(self._on_link_change, self._remove, self._resend)
        self._waiting: deque[EncodedItem] = deque()
        self._spare_buffers: list[memoryview] = []
        self._limits: list[pb.WriteLimits] = []
        self._accepted = self._pending_bytes = self._new_bytes = 0
        self._lock = threading.Lock()
        self._is_timer_set = self._is_due = self._watching = False
        self._failure: HeadraceError | None = None
        self._late_refusal: RefusedError | None = None
        self._has_reported = False

    def connect(self, opening: pb.WriteOpen) -> None:
        if self._opening is None and not self._failure:
            self._opening = opening
            self._loop = asyncio.get_running_loop()
            self._shards.listen(self._follow_shards)

    def start_over(self) -> bool:
        """Disconnects and forgets the signature, unless an item was ever taken or it is closed."""
        if self.pending or self._accepted or self.is_closed or self._shards.is_closed:
            return False
        self._shards.forget(self._follow_shards)
        self._router.cancel_links()
        self._opening = None
        self._limits = []
        self._failure = None
        return True

    def _check_usable(self) -> None:
        if self._shards.is_forked:  # no thread here would ever send it
            raise ForkedError
        if self._failure:
            raise type(self._failure)(*self._failure.args)

    def raise_late_refusal(self) -> None:
        """Raises, once, for an item that was taken and then broke a shard's new limits."""
        if refusal := self._late_refusal:
            self._late_refusal = None
            raise refusal

    def may_send_raw(self, size: int, steps: int) -> bool:
        """Returns true if every shard takes this size uncompressed, as any may get the item."""
        links = self._router.links
        return bool(links) and all(link.slots.accepts(size, steps) for link in links)

    def spare_buffer(self) -> memoryview | None:
        """Returns an accepted raw payload to reuse, since new pages cost more than the copy."""
        try:
            return self._spare_buffers.pop()
        except IndexError:
            return None

    def try_add(self, item: EncodedItem) -> bool:
        """Buffers `item`, or returns false if there is no room. Raises if it can never fit."""
        self._check_usable()
        if not self._limits:
            return False
        for limits in self._limits:
            self._check(item, limits)
        size = len(item.payload)
        with self._lock:
            full = self._pending_bytes + size > self._buffer_bytes or self.pending >= _MAX_PENDING
            if full and self.pending:
                return False
            self.pending += 1
            self._pending_bytes += size
            self._new_bytes += size
            self._waiting.append(item)
        if not self._is_due and self._is_filling():
            self._is_due = True
            self._loop.call_soon_threadsafe(self.send_now)
        elif not self._is_timer_set:
            self._is_timer_set = True
            self._loop.call_soon_threadsafe(
                self._loop.call_later, _LINGER_SECONDS, self._on_linger_timer
            )
        return True

    def _is_filling(self) -> bool:
        return len(self._waiting) >= _LINGER_ITEMS or 2 * self._new_bytes > self._buffer_bytes

    def _on_linger_timer(self) -> None:
        self._is_timer_set = False
        self.send_now()

    def send_now(self) -> None:
        """Ends the linger, so that waiting items go out as soon as the shards have room."""
        self._is_due = True
        self._new_bytes = 0
        self._dispatch()

    def _check(self, item: EncodedItem, limits: pb.WriteLimits) -> None:
        try:
            if item.decoded_bytes > limits.max_decoded_bytes:
                raise RefusedError(
                    f"A trajectory of {format_bytes(item.decoded_bytes)} is above the "
                    f"{format_bytes(limits.max_decoded_bytes)} that table {self._table!r} lets "
                    "readers decode. Raise its max_decoded_bytes, or write shorter trajectories."
                )
            check_fits(self._table, limits, len(item.payload), item.offer.steps)
        except RefusedError:
            self.refused["too-large"] += 1
            raise

    def is_flushed(self) -> bool:
        if self.pending:
            self._check_usable()
            self.send_now()
        return not self.pending

    def reasons(self) -> list[str]:
        return [link.waiting_for for link in self._router.links] or self._shards.unresolved

    def stats(self) -> WriterStats:
        reasons = [link.waiting_for for link in self._router.links]
        with self._lock:
            accepted = self._accepted
            pending = self.pending
        return WriterStats(
            accepted=accepted,
            pending=pending,
            in_doubt=self._router.in_doubt,
            dropped=self._router.dropped,
            refused=dict(self.refused),
            waiting_for="; ".join(reasons) if pending and all(reasons) else "",
        )

    def _follow_shards(self) -> None:
        assert self._opening
        if self._shards.is_closed:
            self.report_loss()
            self._fail(HeadraceError("The client is closed."))
        self._router.follow(self._shards.known, self._opening)
        self._on_link_change()

    def _resend(self, items: Reversible[EncodedItem]) -> None:
        self._waiting.extendleft(reversed(items))
        self._is_due = True

    def _fail(self, failure: HeadraceError) -> None:
        self._failure = self._failure or failure
        self.changed.notify()

    def _remove(self, items: list[EncodedItem], accepted: bool = True) -> None:
        size = sum(len(item.payload) for item in items)
        with self._lock:
            self._accepted += accepted * len(items)
            self.pending -= len(items)
            self._pending_bytes -= size
        self._spare_buffers += [p.payload for p in items if isinstance(p.payload, memoryview)]

    def _on_link_change(self) -> None:
        """Updates the limits, the buffer's size and the routing from the links' state."""
        links = self._router.links
        limits = [link.limits for link in links if link.limits]
        for link in links:
            self._failure = self._failure or link.refusal
        if self._is_sized_by_link:
            wanted = _DEFAULT_BUFFER_BYTES + sum(link.extra_buffer_bytes for link in links)
            self._buffer_bytes = min(wanted, _MAX_BUFFER_BYTES)
        self._router.fail_over()
        if limits and limits != self._limits:
            self._limits = limits
            self._refuse_what_no_longer_fits()
        self._dispatch()
        self.changed.notify()

    def _refuse_what_no_longer_fits(self) -> None:
        """Refuses the buffered items that break a shard's new limits."""
        # Limits come with a stream's first response, so its link has not offered any items yet.
        queues = [(self._waiting, limits) for limits in self._limits]
        queues += [(k.items, k.limits) for k in self._router.links if k.is_open and k.limits]
        for queue, limits in queues:
            for item in queue.copy():
                try:
                    self._check(item, limits)
                except RefusedError as refusal:
                    queue.remove(item)
                    self._remove([item], accepted=False)
                    self._late_refusal = refusal

    def _watch(self) -> None:
        """Checks the links on a timer, since an unresponsive shard causes no event."""
        self._watching = False
        if not self._failure:
            self._on_link_change()

    def _dispatch(self) -> None:
        if self.pending and not self._watching and len(self._shards.known) > 1:
            self._watching = True
            self._loop.call_later(_WATCH_SECONDS, self._watch)
        if not self._is_due:
            return
        self._router.distribute(self._waiting, self.pending)
        self._is_due = False
        if self._waiting:  # checked after the reset, so an item added meanwhile is not missed
            self._is_due = True

    @property
    def is_sending(self) -> bool:
        return bool(self.pending) and not self._failure and self._loop.is_running()

    def report_loss(self) -> None:
        """Logs, once, the trajectories that were taken and will now never be sent."""
        if self._shards.is_forked or self._has_reported:
            return
        if self.pending:
            log.warning("Closed with %d trajectories not accepted by a server.", self.pending)
        if self._late_refusal:
            log.warning("A trajectory was lost: %s", self._late_refusal)
        self._has_reported = bool(self.pending or self._late_refusal)

    def __del__(self) -> None:
        self.report_loss()  # the event loop ended before the writer was closed

    async def drain(self) -> None:
        """Sends everything in the buffer, however long that takes, and then closes."""
        try:
            with contextlib.suppress(HeadraceError):
                await self.changed.until(self.is_flushed)
        finally:
            await self.close(GRACE_SECONDS)

    async def close(self, seconds: float, is_loss_reported: bool = False) -> None:
        self._has_reported |= is_loss_reported
        self.report_loss()
        self.is_closed = True
        self._fail(HeadraceError("The writer is closed."))
        self._shards.forget(self._follow_shards)
        await close_links(self._router.links, seconds)


class _Router:
    """Spreads a writer's trajectories over the shards.

    `links`, `dropped` and `in_doubt` may be read from any thread, the rest only on the event loop.
    """

    def __init__(
        self,
        on_change: Callable[[], None],
        on_accepted: Callable[[list[EncodedItem]], None],
        on_returned: Callable[[Reversible[EncodedItem]], None],
    ) -> None:
        self._on_change = on_change
        self._on_accepted = on_accepted
        self._on_returned = on_returned
        self._links: dict[Shard, WriteLink] = {}
        self._former_drops: Counter[str] = Counter()
        self._turn = 0

    @property
    def links(self) -> list[WriteLink]:
        return list(self._links.values())

    @property
    def dropped(self) -> dict[str, int]:
        return sum_counts([self._former_drops, *(link.dropped for link in self.links)])

    @property
    def in_doubt(self) -> int:
        """Returns the number of items that wait on a broken shard while another one works."""
        links = self.links
        is_any_open = any(link.is_open for link in links)
        return is_any_open * sum(len(link.items) for link in links if link.has_failed)

    def follow(self, known: list[Shard], opening: pb.WriteOpen) -> None:
        for shard in self._links.keys() - set(known):
            link = self._links.pop(shard)
            link.task.cancel()
            self._on_returned(link.items)
            self._former_drops += link.dropped
        for shard in known:
            if shard not in self._links:
                self._links[shard] = WriteLink(shard, opening, self._on_change, self._on_accepted)

    def cancel_links(self) -> None:
        for link in self._links.values():
            link.task.cancel()
        self._links = {}

    def fail_over(self) -> None:
        """Takes items back from a full or broken shard, if another may do better."""
        links = self._links.values()
        for link in links:
            if link.is_unresponsive() and any(k.is_open for k in links if k is not link):
                link.abandon_stream()  # keepalive would take up to 20 s to find out
            if link.is_blocked() and any(other.is_idle() for other in links):
                link.restart()  # a new stream withdraws the offers
                self._on_returned(link.take_back(in_doubt_too=False))
            elif link.has_failed and link.items:
                silence = time.monotonic() - link.last_response
                give_up = silence > _FAILOVER_SECONDS and any(other.is_open for other in links)
                self._on_returned(link.take_back(in_doubt_too=give_up))

    def distribute(self, waiting: deque[EncodedItem], pending: int) -> None:
        """Moves items from `waiting` to the links, until each has its share of `pending`."""
        # Count shards that are still connecting, or the quickest would get all of a burst.
        usable = sum(not link.has_failed for link in self._links.values())
        share = math.ceil(pending / max(usable, 1))
        links = [link for link in self._links.values() if link.has_room(share)]
        while links and waiting:
            link = links[0]
            if len(links) > 1:  # pick the least busy, round-robin among equals
                self._turn = (self._turn + 1) % len(links)
                link = min(links[self._turn :] + links[: self._turn], key=lambda k: len(k.items))
            link.add(waiting.popleft())
            if not link.has_room(share):
                links.remove(link)
