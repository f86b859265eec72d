"""Fetches, checks and uploads a rank's next shares while it trains on this one."""

import contextlib
import queue
import threading
from typing import NamedTuple

import torch

from ..client import Client
from ..core.patience import patiently
from ..core.stopping import POLL_SECONDS, Stop, Stopped
from ..policy.spec import TABLE, RunSpec
from .config import Job
from .screening import Rows, Screen
from .trajectories import Trajectories, to_device


class Share(NamedTuple):
    trajectories: Trajectories
    returns: list[tuple[int, float]]
    mean_version: float


def make_share(rows: Rows, spec: RunSpec, device: torch.device) -> Share:
    version = float(rows.fixed["policy_version"].mean())
    return Share(to_device(rows, spec, device), rows.returns, version)


class Feed:
    """Holds at most `learner.prefetch` shares besides the one that was last taken."""

    def __init__(
        self, client: Client, job: Job, spec: RunSpec, size: int, device: torch.device
    ) -> None:
        self.screen = Screen(spec, job.learner.max_bad_updates * size)
        self._spec, self._size, self._device = spec, size, device
        # Queue depth is policy lag, so the table holds just the batch that is being made ready.
        self._batches = client.batches(TABLE, size, prefetch=0, max_steps=job.algorithm.batch_steps)
        self._room = threading.Semaphore(job.learner.prefetch + 1)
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
            with self._batches, contextlib.suppress(Stopped):
                while not self._closed:
                    if self._room.acquire(timeout=POLL_SECONDS):
                        self._ready.put(self._upload(self._fetch(), stream))
        except Exception as error:
            self._ready.put(error)

    def _fetch(self) -> Rows:
        """A whole update on the few trajectories that were not dropped would overfit them."""
        rows = None
        while rows is None or 2 * len(rows) <= self._size:
            batch = patiently(
                lambda seconds: self._batches.next(timeout=seconds), self._closed, report_after=60
            )
            if kept := self.screen.sift(batch):
                rows = rows + kept if rows else kept
        return rows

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
