"""A writer's links to all shards: which one takes a parcel, and when another takes it over."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Reversible

from ..proto import replay_pb2 as pb
from .results import sum_counts
from .shards import Shard
from .write_link import Parcel, WriteLink

_FAILOVER_SECONDS = 5.0
"""How long a broken shard gets to say whether it accepted what it was sent."""


class Router:
    """Spreads a writer's trajectories over the shards.

    `links`, `dropped` and `in_doubt` may be read from any thread, the rest only on the event loop.
    """

    def __init__(
        self,
        on_change: Callable[[], None],
        on_accepted: Callable[[list[Parcel]], None],
        on_returned: Callable[[Reversible[Parcel]], None],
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
        """Parcels that wait to hear from a broken shard, while another works."""
        links = self.links
        is_any_open = any(link.is_open for link in links)
        return is_any_open * sum(len(link.parcels) for link in links if link.has_failed)

    def follow(self, known: list[Shard], opening: pb.WriteOpen) -> None:
        for shard in self._links.keys() - set(known):
            link = self._links.pop(shard)
            link.task.cancel()
            self._on_returned(link.parcels)
            self._former_drops += link.dropped
        for shard in known:
            if shard not in self._links:
                self._links[shard] = WriteLink(shard, opening, self._on_change, self._on_accepted)

    def cut_links(self) -> None:
        for link in self._links.values():
            link.task.cancel()
        self._links = {}

    def fail_over(self) -> None:
        """Returns the parcels that wait on a full or broken shard, where another may do better."""
        links = self._links.values()
        for link in links:
            if link.is_silent() and any(other.is_open for other in links if other is not link):
                link.give_up_stream()  # keepalive would take up to 20 s to find out
            if link.is_stuck() and any(other.is_spare() for other in links):
                link.restart()  # which withdraws its offers
                self._on_returned(link.take_back(in_doubt_too=False))
            elif link.has_failed and link.parcels:
                silence = time.monotonic() - link.last_heard
                give_up = silence > _FAILOVER_SECONDS and any(other.is_open for other in links)
                self._on_returned(link.take_back(in_doubt_too=give_up))

    def spread(self, waiting: deque[Parcel], pending: int) -> None:
        """Takes from `waiting` until each link has its share of all that is `pending`."""
        # A shard that is still connecting has a share, or the quickest would get all of a burst.
        hopeful = sum(not link.has_failed for link in self._links.values())
        share = math.ceil(pending / max(hopeful, 1))
        links = [link for link in self._links.values() if link.has_room(share)]
        while links and waiting:
            link = links[0]
            if len(links) > 1:  # the least busy, and in turn among equals
                self._turn = (self._turn + 1) % len(links)
                link = min(links[self._turn :] + links[: self._turn], key=lambda k: len(k.parcels))
            link.add(waiting.popleft())
            if not link.has_room(share):
                links.remove(link)
