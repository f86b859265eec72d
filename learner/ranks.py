"""Collective operations between the learner's ranks, and how the ranks stop together.

Every collective begins with a vote: an all-reduce to which each rank gives one integer. All votes
have the same shape, so a rank that fails or is asked to stop can vote to leave from anywhere in its
work. That vote pairs with whichever one the other ranks reach next, and they all raise there.
Votes use gloo, so that they never wait for a GPU.
"""

import concurrent.futures
import contextlib
import json
import threading
import zlib
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

from ..core.errors import ConfigError, DeadlineError, HeadraceError, describe
from ..core.stopping import POLL_SECONDS, Stop, Stopped, retry
from ..core.vitals import RANK_ACTIVITIES, TimeSplit
from .placement import Placement

_LEAVING = -1
_YEAR_SECONDS = 3e7  # a far longer timeout would overflow torch's clock
_STOP_GRACE_SECONDS = 4.0
"""A rank that was asked to stop waits only this long for the others, to leave time to save."""


class Ranks:
    """This rank's connection to the others. With one rank, no process group is made."""

    def __init__(self, place: Placement, device: torch.device, stop: Stop, timeout: float) -> None:
        self.rank = place.rank
        self.size = place.size
        self.is_idle = False
        """True while this rank's batch is only a placeholder, so that it adds zeros to sums."""
        self.queues_collectives = self.size > 1 and device.type == "cuda"
        """True if collectives are queued on the GPU, and return before they have run."""
        self.has_lost_peer = False
        """True once another rank has stopped answering. A queued collective may then never end."""
        self.clock = TimeSplit(RANK_ACTIVITIES)
        self._device = device
        self._stop = stop
        self._has_left = self.size == 1
        self._vote_group: Any = None
        if self.size > 1:
            self._join(place, timedelta(seconds=min(timeout, _YEAR_SECONDS)))

    def _join(self, place: Placement, timeout: timedelta) -> None:
        joined: concurrent.futures.Future[Any] = concurrent.futures.Future()

        # torch would read a path as a URL, and cut it at a ? or #.
        path = place.rendezvous.partition("file://")[2]

        def join() -> None:
            try:
                if on_gpu := self._device.type == "cuda":
                    torch.cuda.set_device(self._device)  # a new thread starts on GPU 0
                distributed.init_process_group(
                    "nccl" if on_gpu else "gloo",
                    None if path else place.rendezvous,
                    timeout,
                    self.size,
                    self.rank,
                    distributed.FileStore(path, self.size) if path else None,  # type: ignore[attr-defined]
                    device_id=self._device if on_gpu else None,
                )
                joined.set_result(distributed.new_group(None, timeout, "gloo") if on_gpu else None)
            except Exception as error:
                reason = f"Rank {self.rank} could not join the others: {_first_line(error)}"
                joined.set_exception(HeadraceError(reason))

        def attempt(seconds: float) -> Any:
            if not concurrent.futures.wait([joined], seconds).done:
                raise DeadlineError.after(seconds, f"all {self.size} ranks to start")
            return joined.result()

        # Joining cannot be interrupted, so it runs in a thread while this one watches for a stop.
        threading.Thread(target=join, name="join", daemon=True).start()
        self._vote_group = retry(attempt, self._stop)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Runs a block such that an exception on one rank ends it on all, with the same reason."""
        try:
            yield
        except Exception as error:
            if not self._has_left:
                with contextlib.suppress(HeadraceError, Stopped):
                    self._gather_ints(_LEAVING)
                    self._leave(error)
            raise
        self._synchronize_device()
        with contextlib.suppress(HeadraceError):  # a rank that is done may have exited already
            self._gather_ints(0)

    def vote(self, value: int = 0) -> list[int]:
        """Returns every rank's `value`, which must not be negative. Raises if a rank is leaving."""
        self._stop.check()
        if _LEAVING in (values := self._gather_ints(value)):
            self._leave(None)
        return values

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every rank's `value`, which must be serialisable as JSON."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        return self._gather_json(text, self.vote(len(text)))

    def any(self, flags: list[bool]) -> list[bool]:
        """Returns the elementwise OR of all ranks' flags.

        The ranks nearly always agree, and one vote on a checksum is enough to show that.
        """
        if len(set(self.vote(zlib.crc32(bytes(flags))))) == 1:
            return flags
        return [True in column for column in zip(*self.all_gather(flags), strict=True)]

    def broadcast_bytes(self, data: bytes) -> bytes:
        """Returns rank 0's `data` on every rank."""
        size = self.vote(len(data))[0]
        if self.size == 1 or not size:
            return data
        buffer = _as_tensor(data) if self.rank == 0 else torch.empty(size, dtype=torch.uint8)
        self._wait(distributed.broadcast(buffer, 0, self._vote_group, async_op=True))
        return buffer.numpy().tobytes()

    def all_reduce(self, *tensors: Tensor) -> None:
        """Replaces each tensor with its sum over the ranks."""
        self.vote()
        for tensor in tensors if self.size > 1 else ():
            if self.is_idle:
                tensor.zero_()
            self._wait_on_device(distributed.all_reduce(tensor, async_op=True))

    def broadcast(self, rank: int, tensors: Iterable[Tensor]) -> None:
        """Overwrites each tensor with the values that it has on `rank`."""
        for tensor in tensors if self.size > 1 else ():
            self.vote()
            dense = tensor.to_dense().contiguous()
            data = dense.view(-1).view(torch.uint8)  # gloo supports few dtypes
            self._wait_on_device(distributed.broadcast(data, rank, async_op=True))
            tensor.copy_(dense.to_sparse() if tensor.is_sparse else dense)

    def _gather_ints(self, value: int) -> list[int]:
        if self.size == 1:
            return [value]
        values = torch.zeros(self.size, dtype=torch.int64)
        values[self.rank] = value
        self._wait(distributed.all_reduce(values, group=self._vote_group, async_op=True))
        return values.tolist()

    def _gather_json(self, text: bytes, sizes: list[int]) -> list[Any]:
        """Returns every rank's parsed `text`. `sizes` has the length of each rank's text."""
        buffer = torch.zeros(sum(sizes), dtype=torch.uint8)
        parts = torch.split(buffer, sizes)
        parts[self.rank].copy_(_as_tensor(text))
        self._wait(distributed.all_reduce(buffer, group=self._vote_group, async_op=True))
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def _leave(self, error: Exception | None) -> NoReturn:
        """Exchanges the ranks' reasons after a vote to leave, and raises the same one on all.

        A failure takes precedence over a request to stop.
        """
        self._has_left = True
        own_reason = ["", ""]
        if isinstance(error, Stopped):
            own_reason = ["stop", self._stop.reason]
        elif error:
            own_reason = ["config" if isinstance(error, ConfigError) else "error", describe(error)]
        text = json.dumps(own_reason).encode()
        self._synchronize_device()
        reasons = self._gather_json(text, self._gather_ints(len(text)))
        for rank, (kind, reason) in enumerate(reasons):
            if kind == "config":
                raise ConfigError(reason)
            if kind == "error":
                raise HeadraceError(f"Rank {rank}: {reason}")
        self._stop.request(next(reason for kind, reason in reasons if kind))
        raise Stopped

    def _synchronize_device(self) -> None:
        """Waits for the GPU, since exiting with collectives still queued hangs the other ranks."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _wait_on_device(self, work: Any) -> None:
        if self._device.type == "cuda":
            work.wait()  # this blocks the CUDA stream, and not the host
        else:
            self._wait(work)

    def _wait(self, work: Any) -> None:
        """Waits for a collective. During an update, the time counts as waiting for ranks."""
        activity = self.clock.activity
        self.clock.begin("ranks" if activity == "update" else activity)
        try:
            self._poll(work)
        finally:
            self.clock.begin(activity)

    def _poll(self, work: Any) -> None:
        stopped_for = 0.0
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # a timeout, or a failure that is raised below
                work.wait(timedelta(seconds=POLL_SECONDS))
            stopped_for += POLL_SECONDS * bool(self._stop)
            if stopped_for > _STOP_GRACE_SECONDS:
                self._has_left = self.has_lost_peer = True
                raise Stopped
        try:
            work.wait()
        except RuntimeError as error:
            self._has_left = self.has_lost_peer = True
            self._stop.check()
            raise HeadraceError(
                f"Rank {self.rank} lost touch with another rank, which died or was silent for "
                f"learner.timeout_seconds: {_first_line(error)}"
            ) from None


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
