"""Gathers actors' requests, and runs the policy on many of them at once."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from ..agents.inference import Answer, Arrays, Inference
from ..core.codec import Array


class Request(NamedTuple):
    observations: Arrays
    state: Array | None
    greedy: bool

    @property
    def rows(self) -> int:
        return len(next(iter(self.observations.values())))


class _Waiting(NamedTuple):
    request: Request
    arrived: float
    answer: asyncio.Future[Answer]


_PRESENT_SECONDS = 1.0
"""A caller that asked this lately is waited for."""


class Batcher:
    """A batch starts when it is full, when every caller has asked, or at its deadline."""

    def __init__(self, thread: Executor, batch_size: int, deadline_seconds: float) -> None:
        self.batches = 0
        self.rows = 0
        self._thread = thread
        self._batch_size = batch_size
        self._deadline_seconds = deadline_seconds
        self._queue: deque[_Waiting] = deque()
        self._queued_rows = 0
        self._arrival = asyncio.Event()
        self._last_asked: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._queue)

    async def act(self, request: Request, caller: str) -> Answer:
        now = time.monotonic()
        self._last_asked.pop(caller, None)  # so that the oldest comes first
        self._last_asked[caller] = now
        waiting = _Waiting(request, now, asyncio.get_running_loop().create_future())
        self._queue.append(waiting)
        self._queued_rows += request.rows
        self._arrival.set()
        try:
            return await waiting.answer
        except asyncio.CancelledError:  # its caller is gone, and its place in the queue is free
            self._queue = deque(other for other in self._queue if other is not waiting)
            self._queued_rows = sum(other.request.rows for other in self._queue)
            raise

    async def run(self, inference: Inference) -> None:
        """Until it is cancelled, or the policy raises."""
        loop = asyncio.get_running_loop()
        while True:
            await self._until_due()
            batch = self._take()
            requests = [waiting.request for waiting in batch]
            answers = await loop.run_in_executor(self._thread, act_at_once, inference, requests)
            for waiting, answer in zip(batch, answers, strict=True):
                if not waiting.answer.done():
                    waiting.answer.set_result(answer)
            self.batches += 1
            self.rows += sum(request.rows for request in requests)

    async def _until_due(self) -> None:
        while True:
            left = None
            if self._queue:
                left = self._queue[0].arrived + self._deadline_seconds - time.monotonic()
                is_full = self._queued_rows >= self._batch_size
                if left <= 0 or is_full or len(self._queue) >= self._callers():
                    return
            self._arrival.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await self._arrival.wait()

    def _callers(self) -> int:
        asked, lately = self._last_asked, time.monotonic() - _PRESENT_SECONDS
        while asked and asked[oldest := next(iter(asked))] < lately:
            del asked[oldest]
        return len(asked)

    def _take(self) -> list[_Waiting]:
        """The oldest request, and those after it that fit and are of its kind."""
        batch = [self._queue.popleft()]
        rows = batch[0].request.rows
        others = []
        while self._queue and rows + self._queue[0].request.rows <= self._batch_size:
            waiting = self._queue.popleft()
            if waiting.request.greedy == batch[0].request.greedy:
                batch.append(waiting)
                rows += waiting.request.rows
            else:
                others.append(waiting)
        self._queue.extendleft(reversed(others))
        self._queued_rows -= rows
        return batch


def act_at_once(inference: Inference, requests: Sequence[Request]) -> list[Answer]:
    first = requests[0]
    if len(requests) == 1:
        return [inference.act(*first)]
    joined = {
        name: np.concatenate([request.observations[name] for request in requests])
        for name in first.observations
    }
    states = [request.state for request in requests if request.state is not None]
    whole = inference.act(joined, np.concatenate(states) if states else None, first.greedy)
    answers = []
    end = 0
    for request in requests:
        rows = slice(end, end := end + request.rows)
        actions = {name: values[rows] for name, values in whole.actions.items()}
        records = {name: values[rows] for name, values in whole.records.items()}
        state = None if whole.state is None else whole.state[rows]
        answers.append(Answer(actions, records, state, whole.version))
    return answers
