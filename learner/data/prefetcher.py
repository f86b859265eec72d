"""Fetches, checks and uploads a rank's next batches while it trains on this one."""

import contextlib
import queue
import threading
from collections.abc import Callable

import torch

from ...agents.spec import RunSpec
from ...core.stopping import POLL_SECONDS, Stop, Stopped
from .batch import RankBatch, make_rank_batch
from .source import Source
from .validator import HostBatch


class Prefetcher:
    """Holds at most `source.on_device` batches besides the one that was last taken."""

    def __init__(
        self, source: Source, spec: RunSpec, device: torch.device, on_ready: Callable[[], None]
    ) -> None:
        self._on_ready = on_ready
        self._source = source
        self._spec = spec
        self._device = device
        self._room = threading.Semaphore(source.on_device + 1)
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
        """Frees the room of the batch that was last taken."""
        self._room.release()

    def _run(self) -> None:
        device = self._device
        stream = None
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # a new thread starts on GPU 0
                stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            with contextlib.closing(self._source), contextlib.suppress(Stopped):
                while not self._closed:
                    if self._room.acquire(timeout=POLL_SECONDS):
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
        self._room.release()
        self._thread.join(timeout=2)
