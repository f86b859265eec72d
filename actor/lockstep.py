"""Acting under `learner.fixed_lag`: each actor plays its own rows of every batch.

The learner cannot make an update without them. So an actor that holds its rows back until it has
the weights that will train on them never misses a version, however slow it is.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..agents.config import table_of_rank
from ..agents.spec import Lockstep
from ..client import Client, Writer
from ..core.stopping import Stop, retry
from ..envs.vector import Arrays
from .rollout import Rollout
from .sender import REPORT_AFTER_SECONDS, abandon
from .telemetry import ActorTelemetry
from .unroll import Unroll
from .watcher import Publication, Watcher


@dataclass
class LockstepActor:
    client: Client
    watcher: Watcher
    telemetry: ActorTelemetry
    stop: Stop
    load: Callable[[Publication], None]
    steps: Rollout

    def run(self, joined: Publication, lockstep: Lockstep, slot: int) -> None:
        """Acts until the weights are of another run or stage, or of a finished run."""
        actor = joined.spec.actor
        own_rows = lockstep.unrolls * actor.envs
        rank_rows = own_rows * actor.count // lockstep.ranks
        rows = range(slot * own_rows, (slot + 1) * own_rows)
        with contextlib.ExitStack() as stack:
            writers = {}
            for rank in {row // rank_rows for row in rows}:
                writers[rank] = self.client.writer(table_of_rank(rank))
                stack.callback(abandon, writers[rank])
            number = 0
            while True:
                played = self._play(lockstep.unrolls) if lockstep.lag else []
                self.telemetry.clock.begin("table_full")
                newest = self.watcher.wait_for(joined.version + number, self.stop)
                if newest.finished or newest.spec != joined.spec:
                    return
                self.load(newest)
                played = played or self._play(lockstep.unrolls)
                self.telemetry.clock.begin("sending")
                for row, trajectory in zip(rows, played, strict=True):
                    trajectory["place"][:] = (number, row)
                    self._put(writers[row // rank_rows], trajectory, actor.unroll)
                for writer in writers.values():
                    self._retry(writer.flush)
                number += 1

    def _play(self, count: int) -> list[Arrays]:
        played: list[Arrays] = []
        for unroll in itertools.islice(self._unrolls(), count):
            played += map(copy.deepcopy, unroll.trajectories())  # the recorder reuses its arrays
        return played

    def _unrolls(self) -> Iterator[Unroll]:
        for step, unroll in self.steps:
            self.stop.check()
            self.telemetry.count(step)
            if unroll:
                yield unroll

    def _put(self, writer: Writer, trajectory: Arrays, steps: int) -> None:
        version = int(trajectory["policy_version"][0])
        self._retry(functools.partial(writer.put, trajectory, policy_version=version, steps=steps))

    def _retry(self, call: Callable[..., None]) -> None:
        retry(lambda seconds: call(timeout=seconds), self.stop, report_after=REPORT_AFTER_SECONDS)
