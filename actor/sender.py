"""Sends an actor's experience to replay: freely, or in lockstep with the learner."""

import concurrent.futures
import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from ..agents.config import DEMONSTRATIONS, REPORTS, table_of_rank
from ..agents.fields import attach_episodes, make_report
from ..agents.recency import recency_factors
from ..agents.spec import Lockstep, RunSpec
from ..client import Client, DeadlineError, Writer
from ..core.protocol import MAX_PRIORITY
from ..core.stopping import POLL_SECONDS, Stop, retry
from .recorders import Trajectory
from .rollout import Experience

# Waiting for a slow learner is an actor's normal state, and one update can take minutes.
REPORT_AFTER_SECONDS = 300.0

_REPORTED_TOGETHER = 64
_ANSWER_SECONDS = 0.02
"""A server nearby takes at most this long to say that it has no room."""
_SHORT_WAIT_SECONDS = 0.1
"""A lot that is only part of a batch may wait this long, while the actor gathers the next part."""


class _Writers:
    """A writer for each of some tables. Its calls wait until they succeed or the actor stops."""

    def __init__(self, client: Client, tables: Iterable[str], stop: Stop) -> None:
        self.by_table = {table: client.writer(table) for table in tables}
        self._stop = stop

    def put(self, table: str, trajectory: Trajectory) -> None:
        versions = trajectory.fields["policy_version"]
        about = {"policy_version": int(versions.min()), "steps": len(versions)}
        put = functools.partial(self.by_table[table].put, producer=trajectory.producer or None)
        self.retry(functools.partial(put, trajectory.fields, priority=trajectory.priority, **about))

    def retry(self, call: Callable[..., None]) -> None:
        retry(lambda seconds: call(timeout=seconds), self._stop, report_after=REPORT_AFTER_SECONDS)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for writer in self.by_table.values():
                stack.callback(abandon, writer)


class Sender:
    """Encodes and sends one lot of experience on a thread, while the actor gathers the next."""

    def __init__(self, client: Client, spec: RunSpec, stop: Stop) -> None:
        self.spec = spec
        tables = [spec.table_of(name) for name in spec.policies]
        others = {REPORTS: spec.plan.is_replayed, DEMONSTRATIONS: spec.keeps_overrides}
        self._writers = _Writers(client, [*tables, *filter(others.get, others)], stop)
        self._of_trajectories = [self._writers.by_table[table] for table in tables]
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "sender")
        self._sending: concurrent.futures.Future[None] | None = None
        self._may_wait_until = 0.0
        self._was_held_back = False

    @property
    def accepted(self) -> int:
        """Returns how many trajectories the tables have accepted."""
        return sum(writer.stats().accepted for writer in self._of_trajectories)

    def is_idle(self, seconds: float = POLL_SECONDS) -> bool:
        """Returns whether the last lot was accepted within `seconds`. Raises if it was refused."""
        if self._sending and concurrent.futures.wait([self._sending], seconds).done:
            self._sending.result()
            self._sending = None
        return self._sending is None

    def is_held_back(self) -> bool:
        """Returns whether the last lot waits for room in a table, or for a server."""
        if not self._sending or self._sending.done() or time.monotonic() < self._may_wait_until:
            return False
        is_held_back = any(writer.stats().waiting_for for writer in self._of_trajectories)
        self._was_held_back |= is_held_back
        return is_held_back

    def send(self, experience: Experience) -> None:
        spec = self.spec
        steps = len(experience.trajectories) * spec.block * spec.actor.unroll
        is_part = steps * spec.actor.count < spec.agent["batch_steps"]
        self._may_wait_until = time.monotonic() + is_part * _SHORT_WAIT_SECONDS
        self._sending = self._thread.submit(self.send_now, experience)
        if self._was_held_back and not is_part:  # this one will be too, and steps would grow stale
            self.is_idle(_ANSWER_SECONDS)
        self._was_held_back = False

    def close(self) -> None:
        self._writers.close()  # which ends the thread's calls
        self._thread.shutdown()

    def send_now(self, experience: Experience) -> None:
        """Sends a lot from the caller's thread, and returns when it has been accepted."""
        if not self.spec.plan.is_replayed:
            spread_episodes(experience)
            self._deliver(experience.trajectories)
            return
        # The replay ratio makes a large lot take many updates, whose steps should not stand still.
        episodes = [episode for _, episode in experience.episodes]
        for start in range(0, len(experience.trajectories) or 1, _REPORTED_TOGETHER):
            part = experience.trajectories[start : start + _REPORTED_TOGETHER]
            self._deliver(part)
            steps = sum(len(each.fields["reward"]) for each in part)
            report = make_report(self.spec, steps, [] if start else episodes)
            put = self._writers.by_table[REPORTS].put
            self._writers.retry(functools.partial(put, report, steps=1))

    def _deliver(self, trajectories: Iterable[Trajectory]) -> None:
        spec = self.spec
        for each in trajectories:
            priority = each.priority
            if spec.plan.is_replayed:
                priority *= float(recency_factors(spec, each.fields["policy_version"]))
            trajectory = each._replace(priority=min(priority, MAX_PRIORITY))
            self._writers.put(spec.table_of(each.policy), trajectory)
            if spec.keeps_overrides and each.fields["overridden"].any():
                self._writers.put(DEMONSTRATIONS, each._replace(priority=1.0))
        self._writers.retry(self._flush)

    def _flush(self, timeout: float) -> None:
        """Waits for the tables to accept all, except what a broken shard may have accepted."""
        for writer in self._of_trajectories:
            try:
                writer.flush(timeout=timeout)
            except DeadlineError:
                if (stats := writer.stats()).pending > stats.in_doubt:
                    raise


class LockstepSender:
    """Sends one actor's rows of each batch to their ranks, under `learner.fixed_lag`."""

    def __init__(
        self, client: Client, spec: RunSpec, lockstep: Lockstep, slot: int, stop: Stop
    ) -> None:
        self.count = lockstep.unrolls * spec.actor.envs // spec.block
        """How many trajectories, or blocks of them, of each batch are this actor's."""
        self.batches_sent = 0
        rows_of_a_rank = self.count * spec.actor.count // lockstep.ranks
        rows = range(slot * self.count, (slot + 1) * self.count)
        self._tables = {row: table_of_rank(row // rows_of_a_rank) for row in rows}
        self._writers = _Writers(client, set(self._tables.values()), stop)

    def send(self, experience: Experience) -> None:
        spread_episodes(experience)
        for (row, table), trajectory in zip(
            self._tables.items(), experience.trajectories, strict=True
        ):
            trajectory.fields["place"][:] = (self.batches_sent, row)
            self._writers.put(table, trajectory)
        for writer in self._writers.by_table.values():
            self._writers.retry(writer.flush)
        self.batches_sent += 1

    def close(self) -> None:
        self._writers.close()


def spread_episodes(experience: Experience) -> None:
    """Has the trajectories carry the episodes, each as few as can be."""
    by_carrier = defaultdict(list)
    for copy, episode in experience.episodes:
        by_carrier[copy % len(experience.trajectories)].append(episode)
    for carrier, episodes in by_carrier.items():
        attach_episodes(experience.trajectories[carrier].fields, episodes)


def abandon(writer: Writer) -> None:
    """Closes a writer, and gives up what its table has no room for."""
    with contextlib.suppress(TimeoutError):
        writer.close(timeout=POLL_SECONDS)
