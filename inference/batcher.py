"""Gathers actors' requests, and runs the policy on many of them at once."""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from ..agents.inference import Answer, Inference
from ..agents.spec import RunSpec
from ..core.codec import Array
from ..core.errors import RefusedError
from ..core.vitals import Vitals
from ..envs.rows import Arrays

_STATE = "the state"


class Request(NamedTuple):
    inference: Inference
    observations: Arrays
    state: Array | None
    greedy: bool

    @property
    def kind(self) -> tuple[int, bool]:
        """Returns what is equal for requests that can share a batch."""
        return id(self.inference), self.greedy

    @property
    def rows(self) -> int:
        return len(next(iter(self.observations.values())))


class _Waiting(NamedTuple):
    request: Request
    arrived: float
    answer: asyncio.Future[Answer]


_PRESENT_SECONDS = 1.0
"""A batch waits for every caller whose last request is no older than this."""
_LONGEST_BATCH_SECONDS = 30.0
"""Once the policy has taken this long over one batch, the role gives no more signs of life."""


class Batcher:
    """Starts a batch when it is full, when every caller has asked, or at its deadline."""

    def __init__(
        self, thread: Executor, batch_size: int, deadline_seconds: float, vitals: Vitals
    ) -> None:
        self._vitals = vitals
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

    async def run(self) -> None:
        """Answers requests until it is cancelled, or a policy raises."""
        loop = asyncio.get_running_loop()
        while True:
            await self._until_due()
            batch = self._take()
            requests = [waiting.request for waiting in batch]
            self._vitals.alive_until = time.monotonic() + _LONGEST_BATCH_SECONDS
            try:
                answers = await loop.run_in_executor(self._thread, act_at_once, requests)
            finally:
                self._vitals.alive_until = math.inf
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
        """Takes the oldest request, and those after it that fit and are for the same weights."""
        batch = [self._queue.popleft()]
        rows = batch[0].request.rows
        others = []
        while self._queue and rows + self._queue[0].request.rows <= self._batch_size:
            waiting = self._queue.popleft()
            if waiting.request.kind == batch[0].request.kind:
                batch.append(waiting)
                rows += waiting.request.rows
            else:
                others.append(waiting)
        self._queue.extendleft(reversed(others))
        self._queued_rows -= rows
        return batch


def act_at_once(requests: Sequence[Request]) -> list[Answer]:
    first = requests[0]
    inference = first.inference
    if len(requests) == 1:
        return [inference.act(first.observations, first.state, first.greedy)]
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


class RequestLayout:
    """Refuses a request to one policy that would spoil a batch for the others in it."""

    def __init__(self, spec: RunSpec, policy: str, exploration: Arrays) -> None:
        frames = spec.env.frame_stack
        spaces = spec.policies[policy].spaces
        parts = {name: part.stacked(frames) for name, part in spaces.observations.items()}
        self._rows = {name: (np.dtype(part.dtype), part.shape) for name, part in parts.items()}
        self._rows |= {name: (rows.dtype, rows.shape[1:]) for name, rows in exploration.items()}
        if size := spec.network.state_size:
            self._rows[_STATE] = (np.dtype(np.float32), (size,))
        self._sizes = {name: np.array(part.sizes) for name, part in parts.items() if part.sizes}
        self._most_rows = spec.rows_of(policy)

    @property
    def most_bytes(self) -> int:
        return self._most_rows * sum(
            t.itemsize * math.prod(shape) for t, shape in self._rows.values()
        )

    def check(self, request: Request) -> None:
        arrays = request.observations | ({} if request.state is None else {_STATE: request.state})
        if arrays.keys() != self._rows.keys():
            raise RefusedError(f"The policy takes {sorted(self._rows)}, not {sorted(arrays)}.")
        count = next(iter(arrays.values())).shape[:1]
        for name, array in arrays.items():
            dtype, shape = self._rows[name]
            if not count or (array.dtype, array.shape) != (dtype, (*count, *shape)):
                raise RefusedError(
                    f"{name!r} is {array.dtype} of {array.shape}, and should be rows of {dtype} "
                    f"of {shape}, as many as the other inputs have."
                )
        self.check_count(*count)
        for name, sizes in self._sizes.items():
            if ((arrays[name] < 0) | (arrays[name] >= sizes)).any():
                raise RefusedError(f"{name!r} has a category outside its space.")

    def check_count(self, rows: int) -> None:
        if not 0 < rows <= self._most_rows:
            raise RefusedError(
                f"A request has {rows} rows, and actor.envs allows {self._most_rows}."
            )
