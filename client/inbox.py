"""A reader's buffer, which gathers deliveries from all shards and decodes them into batches."""

import asyncio
import logging
import math
import random
from collections import deque

import numpy as np

from ..core.codec import BYTES_WORTH_A_THREAD, Codec, CorruptPayloadError, Decoded
from ..core.errors import CorruptError, HeadraceError, RefusedError
from ..core.signature import check_match
from ..proto import replay_pb2 as pb
from .deadline import GRACE_SECONDS, Signal
from .link import close_links
from .read_link import Arrival, ReadLink
from .results import Batch
from .shards import Shard, Shards

log = logging.getLogger(__name__)


class Inbox:
    def __init__(self, shards: Shards, opening: pb.ReadOpen, over_all_shards: bool) -> None:
        self.changed = Signal()
        self.ready: deque[tuple[Batch, dict[ReadLink, list[int]]]] = deque()
        """The decoded batches, each with the numbers of its deliveries on each link."""
        self.failure: BaseException | None = None
        self._shards = shards
        self._opening = opening
        self._size = opening.batch_size
        self._links: dict[Shard, ReadLink] = {}
        self._leaving: list[ReadLink] = []
        self._decoder: asyncio.Task[None] | None = None
        self._gathered: list[Arrival] = []
        self._batches_ahead = 0
        self._over_all_shards = over_all_shards
        self._is_asking_all = False
        self._turn = self._next_share = random.getrandbits(16)
        self._warned = False

    def request(self, batches_ahead: int, from_any_shard: bool = False) -> None:
        """Asks each shard for its share of what is missing, or with `from_any_shard` for all.

        It asks for no more than `batches_ahead`, since any surplus would only grow stale here.
        """
        if self._decoder is None:
            self._decoder = asyncio.create_task(self._keep_decoding())
            self._shards.listen(self._follow_shards)
        self._batches_ahead = batches_ahead
        links = list(self._links.values())
        missing = batches_ahead * self._size - sum(link.held for link in links)
        if from_any_shard and len(links) > 1:
            for link in links:
                link.is_behind |= not self._is_asking_all and link.outstanding > 0
                link.set_demand(max(link.outstanding, missing))
            self._is_asking_all = True
        elif links and missing > 0:
            self._ask_in_shares(links, missing)

    def _ask_in_shares(self, links: list[ReadLink], missing: int) -> None:
        supplying = [link for link in links if not link.is_behind] or links
        more = max(0, missing - sum(link.outstanding for link in supplying))
        self._next_share += 1
        for place, link in enumerate(supplying, start=self._next_share):
            link.set_demand(link.outstanding + (more + place % len(supplying)) // len(supplying))
        for link in set(links).difference(supplying):
            link.set_demand(1)  # a lagging shard shows that it is back by answering

    def linger(self) -> None:
        for link in self._links.values():
            link.linger()

    def send_now(self) -> None:
        for link in self._links.values():
            link.send_now()

    def reasons(self) -> list[str]:
        return [link.waiting_for for link in self._links.values()] or self._shards.unresolved

    def _follow_shards(self) -> None:
        known = self._shards.known
        if self._shards.is_closed:
            self.failure = self.failure or HeadraceError("The client is closed.")
            self.changed.notify()
        for shard in self._links.keys() - set(known):
            self._links.pop(shard).task.cancel()
        before = (self._opening.partial, self._opening.idle_steps)
        self._opening.partial |= len(known) > 1
        if self._over_all_shards and len(known) > 1:
            self._opening.idle_steps = math.ceil(self._opening.max_steps / len(known))
        if before != (self._opening.partial, self._opening.idle_steps):
            for link in self._links.values():
                link.restart()
        for shard in known:
            if shard not in self._links:
                self._links[shard] = ReadLink(shard, self._opening, self._on_link_change)
        self.request(self._batches_ahead)

    def _on_link_change(self) -> None:
        for link in self._links.values():
            self.failure = self.failure or link.refusal
        self.changed.notify()

    def _gather(self) -> bool:
        """Takes arrivals from the shards in turn, once there are enough for a batch."""
        links = list(self._links.values())
        gathered = self._gathered
        if len(gathered) + sum(len(link.arrivals) for link in links) < self._size:
            return False
        if self._is_asking_all:
            self._is_asking_all = False
            for link in links:
                link.set_demand(0)
            self.request(self._batches_ahead)
        while len(gathered) < self._size:
            self._turn += 1
            if arrivals := links[self._turn % len(links)].arrivals:
                gathered.append(arrivals.popleft())
        return True

    async def _keep_decoding(self) -> None:
        codec = None
        try:
            while True:
                await self.changed.until(self._gather)
                arrivals = self._gathered
                codec = codec or Codec(arrivals[0].link.signature)
                for link in {arrival.link for arrival in arrivals}:
                    check_match(codec.signature, link.signature)
                steps = sum(arrival.delivery.steps for arrival in arrivals)
                if steps * codec.step_bytes > BYTES_WORTH_A_THREAD:
                    result = await asyncio.to_thread(_assemble, codec, arrivals)
                else:
                    result = _assemble(codec, arrivals)
                self._take_result(result)
                del arrivals, result  # free the payloads as soon as the user drops the batch
        except Exception as error:
            self.failure = error
            self.changed.notify()

    def _take_result(self, result: Batch | list[int]) -> None:
        if isinstance(result, Batch):
            numbers: dict[ReadLink, list[int]] = {}
            for arrival in self._gathered:
                numbers.setdefault(arrival.link, []).append(arrival.number)
            self._gathered = []
            self.ready.append((result, numbers))
            self.changed.notify()
            return
        for position in reversed(result):
            arrival = self._gathered.pop(position)
            arrival.link.reject(arrival.number)
            if not self._warned and not arrival.is_overwritten():
                self._warned = True
                log.warning("Dropping corrupt trajectories; table stats count them by producer.")

    def is_deadlocked(self) -> bool:
        """Returns true if every live shard is full of partial batches that readers hold."""
        jams = [link.jam for link in self._links.values() if link.is_open]
        return self._opening.partial and bool(jams) and all(jams)

    async def break_deadlock(self) -> None:
        """Gives back this reader's partial batch, so that another reader can finish its own."""
        links = list(self._links.values())
        held = len(self._gathered) + sum(len(link.arrivals) for link in links)
        if held >= self._size:
            return
        if all(link.jam == pb.JAM_BY_THIS_READER for link in links):
            raise RefusedError(
                f"A batch of {self._size:,} can never be drawn from table {self._opening.table!r}:"
                f" its {len(links)} shards are full with {held:,} trajectories. "
                "Raise the table's bounds, or ask for less."
            )
        self._links = {}
        self._gathered = []
        try:
            await close_links(links, GRACE_SECONDS)
        finally:
            if not self.failure:
                self._follow_shards()

    async def close(self, seconds: float, closed: str = "batch iterator") -> None:
        """Closes the links. A second call waits for the same links as the first."""
        self.failure = self.failure or HeadraceError(f"The {closed} is closed.")
        self._shards.forget(self._follow_shards)
        if self._decoder:
            self._decoder.cancel()
        self.ready.clear()
        self.changed.notify()
        self._leaving += self._links.values()
        self._links = {}
        self._gathered = []
        try:
            await close_links(self._leaving, seconds)
        finally:
            self._leaving = []


def _assemble(codec: Codec, arrivals: list[Arrival]) -> Batch | list[int]:
    """Returns the decoded batch, or the positions of the arrivals that are corrupt."""
    limit = min(link.max_decoded_bytes for link in {arrival.link for arrival in arrivals})
    decoded = codec.decode_uniform([arrival.payload for arrival in arrivals], limit)
    result = decoded or _decode_each(codec, arrivals)
    if isinstance(result, list):
        return result
    data, lengths = result
    deliveries = [arrival.delivery for arrival in arrivals]
    return Batch(
        data=data,
        lengths=lengths,
        steps=np.array([d.steps for d in deliveries], np.int64),
        policy_versions=np.array([d.policy_version for d in deliveries], np.int64),
        keys=np.array([d.key for d in deliveries], np.int64),
        priorities=np.array([d.priority for d in deliveries], np.float64),
        probabilities=np.array([d.probability for d in deliveries], np.float64),
        table_sizes=np.array([d.table_size for d in deliveries], np.int64),
        redelivered=np.array([d.redelivered for d in deliveries], np.bool_),
    )


def _decode_each(codec: Codec, arrivals: list[Arrival]) -> Decoded | list[int]:
    parsed = []
    corrupt = []
    for position, arrival in enumerate(arrivals):
        try:
            parsed.append(codec.parse(arrival.payload, arrival.link.max_decoded_bytes))
        except CorruptError:
            corrupt.append(position)
    if corrupt:
        return corrupt
    try:
        decoded = codec.decode(parsed)
    except CorruptPayloadError as error:
        return [error.position]
    return [place for place, arrival in enumerate(arrivals) if arrival.is_overwritten()] or decoded
