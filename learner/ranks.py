"""The learner's processes, and how they stay in step.

Every exchange begins with a vote, and all votes have one shape. So a rank may leave from anywhere
in its work: its last vote meets whichever one the others come to next, and they all leave there.
Votes go over gloo, so that they never wait for a GPU.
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
_FAREWELL_SECONDS = 4.0
"""How long a rank that was asked to stop waits for the others. It must still have time to save."""


class Ranks:
    def __init__(self, place: Placement, device: torch.device, stop: Stop, timeout: float) -> None:
        self.rank = place.rank
        self.size = place.size
        self.is_idle = False
        """This rank has only a placeholder for data, and adds nothing to any sum."""
        self.queues_collectives = self.size > 1 and device.type == "cuda"
        self.has_lost_peer = False
        """A collective that was queued on the GPU may then never end."""
        self.clock = TimeSplit(RANK_ACTIVITIES)
        self._device = device
        self._stop = stop
        self._has_left = self.size == 1
        self._votes: Any = None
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

        threading.Thread(target=join, name="join", daemon=True).start()  # it cannot be cut short
        self._votes = retry(attempt, self._stop)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If one rank leaves this block by an exception, so do all, with the same reason."""
        try:
            yield
        except Exception as error:
            if not self._has_left:
                with contextlib.suppress(HeadraceError, Stopped):
                    self._cast(_LEAVING)
                    self._leave(error)
            raise
        self._drain_device()
        with contextlib.suppress(HeadraceError):  # whoever is through first may exit at once
            self._cast(0)

    def _drain_device(self) -> None:
        """A rank that exits with collectives still queued on its GPU would hang the others'."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def vote(self, value: int = 0) -> list[int]:
        """Every rank's value, which must not be negative."""
        self._stop.check()
        if _LEAVING in (values := self._cast(value)):
            self._leave(None)
        return values

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must suit JSON."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        return self._exchange(text, self.vote(len(text)))

    def any(self, flags: list[bool]) -> list[bool]:
        """Which are set on any rank. They nearly always agree, which one vote can tell."""
        if len(set(self.vote(zlib.crc32(bytes(flags))))) == 1:
            return flags
        return [True in column for column in zip(*self.all_gather(flags), strict=True)]

    def broadcast_bytes(self, data: bytes) -> bytes:
        """Rank 0's bytes."""
        size = self.vote(len(data))[0]
        if self.size == 1 or not size:
            return data
        buffer = _as_tensor(data) if self.rank == 0 else torch.empty(size, dtype=torch.uint8)
        self._wait(distributed.broadcast(buffer, 0, self._votes, async_op=True))
        return buffer.numpy().tobytes()

    def all_reduce(self, *tensors: Tensor) -> None:
        """Replaces each tensor with its sum over the ranks."""
        self.vote()
        for tensor in tensors if self.size > 1 else ():
            if self.is_idle:
                tensor.zero_()
            self._wait_on_device(distributed.all_reduce(tensor, async_op=True))

    def broadcast(self, rank: int, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            self.vote()
            dense = tensor.to_dense().contiguous()  # as bytes, since gloo knows few types
            data = dense.view(-1).view(torch.uint8)
            self._wait_on_device(distributed.broadcast(data, rank, async_op=True))
            tensor.copy_(dense.to_sparse() if tensor.is_sparse else dense)

    def _cast(self, value: int) -> list[int]:
        if self.size == 1:
            return [value]
        values = torch.zeros(self.size, dtype=torch.int64)
        values[self.rank] = value
        self._wait(distributed.all_reduce(values, group=self._votes, async_op=True))
        return values.tolist()

    def _exchange(self, text: bytes, sizes: list[int]) -> list[Any]:
        buffer = torch.zeros(sum(sizes), dtype=torch.uint8)
        parts = torch.split(buffer, sizes)
        parts[self.rank].copy_(_as_tensor(text))
        self._wait(distributed.all_reduce(buffer, group=self._votes, async_op=True))
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def _leave(self, error: Exception | None) -> NoReturn:
        """Raises the reason for which some rank left.

        Follows a vote in which some rank left. A failure outranks a request to stop.
        """
        self._has_left = True
        mine = ["", ""]
        if isinstance(error, Stopped):
            mine = ["stop", self._stop.reason]
        elif error:
            mine = ["config" if isinstance(error, ConfigError) else "error", describe(error)]
        text = json.dumps(mine).encode()
        self._drain_device()
        reasons = self._exchange(text, self._cast(len(text)))
        for rank, (kind, reason) in enumerate(reasons):
            if kind == "config":
                raise ConfigError(reason)
            if kind == "error":
                raise HeadraceError(f"Rank {rank}: {reason}")
        self._stop.request(next(reason for kind, reason in reasons if kind))
        raise Stopped

    def _wait_on_device(self, work: Any) -> None:
        if self._device.type == "cuda":
            work.wait()  # only the stream waits
        else:
            self._wait(work)

    def _wait(self, work: Any) -> None:
        activity = self.clock.activity
        self.clock.begin("ranks" if activity == "update" else activity)
        try:
            self._wait_for(work)
        finally:
            self.clock.begin(activity)

    def _wait_for(self, work: Any) -> None:
        stopped_for = 0.0
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # not done yet, or failed: see below
                work.wait(timedelta(seconds=POLL_SECONDS))
            stopped_for += POLL_SECONDS * bool(self._stop)
            if stopped_for > _FAREWELL_SECONDS:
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
