"""Fetches, checks and uploads a rank's next shares while it trains on this one."""

import contextlib
import queue
import threading

import torch

from ..core.stopping import POLL_SECONDS, Stop, Stopped
from ..policy.spec import RunSpec
from .screening import Rows
from .share import Share, make_share
from .sources.source import Source


class Feed:
    """Holds at most `prefetch` shares besides the one that was last taken."""

    def __init__(self, source: Source, spec: RunSpec, prefetch: int, device: torch.device) -> None:
        self._source, self._spec, self._device = source, spec, device
        self._room = threading.Semaphore(prefetch + 1)
        self._ready: queue.SimpleQueue[Share | Exception] = queue.SimpleQueue()
        self._closed = Stop()
        self._thread = threading.Thread(target=self._run, name="feed", daemon=True)
        self._thread.start()

    def take(self, seconds: float) -> Share | None:
        try:
            share = self._ready.get(timeout=seconds)
        except queue.Empty:
            return None
        if isinstance(share, Exception):
            raise share
        return share

    def release(self) -> None:
        """The share that was last taken has been trained on."""
        self._room.release()

    def _run(self) -> None:
        device, stream = self._device, None
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # a new thread starts on GPU 0
                stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            with contextlib.closing(self._source), contextlib.suppress(Stopped):
                while not self._closed:
                    if self._room.acquire(timeout=POLL_SECONDS):
                        self._ready.put(self._upload(self._source.fetch(self._closed), stream))
        except Exception as error:
            self._ready.put(error)

    def _upload(self, rows: Rows, stream: "torch.cuda.Stream | None") -> Share:
        if stream is None:
            return make_share(rows, self._spec, self._device)
        with torch.cuda.stream(stream):
            share = make_share(rows, self._spec, self._device)
        stream.synchronize()
        for tensor in share.trajectories._fields.values():
            tensor.record_stream(torch.cuda.default_stream(self._device))
        return share

    def close(self) -> None:
        self._closed.request("closed")
        self._room.release()
        self._thread.join(timeout=2)
