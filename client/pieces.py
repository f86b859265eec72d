"""Sends the data of a Write stream as many calls at once.

The server keeps gRPC's window shut, to bound its memory, so a stream moves one message in a round
trip. Calls side by side have a window each, and credit says how many there may be.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from ..core.framing import Bytes, pack, take_bytes
from ..core.transport import CHUNK_BYTES
from ..proto import replay_pb2 as pb
from .shards import CALL_ERRORS, Shard

_MOST_CALLS = 128


class Pieces:
    def __init__(self, shard: Shard, on_answer: Callable[[bool], None]) -> None:
        """`on_answer` is told whether a call succeeded."""
        self._shard = shard
        self._on_answer = on_answer
        self._calls: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        """The calls that are unanswered."""
        return len(self._calls)

    def send(self, unsent: deque[Bytes], stream: int, offset: int, window_end: int) -> int:
        """Takes what the window allows from `unsent`, which starts at `offset`. Returns its end."""
        while unsent and offset < window_end and len(self._calls) < _MOST_CALLS:
            data = take_bytes(unsent, min(CHUNK_BYTES, window_end - offset))
            request = pack(pb.Piece(stream=stream, offset=offset), data)
            self._calls.add(asyncio.create_task(self._call(request)))
            offset += sum(map(len, data))
        return offset

    async def _call(self, request: bytes) -> None:
        has_arrived = True
        try:
            await self._shard.write_piece(request, metadata=self._shard.metadata)
        except CALL_ERRORS:
            has_arrived = False
        self._calls.discard(asyncio.current_task())
        self._on_answer(has_arrived)

    def cancel(self) -> None:
        for call in self._calls:
            call.cancel()
        self._calls.clear()
