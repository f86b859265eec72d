"""Holds an actor's experience while replay cannot take it, since outside simulators never wait.

The newest trajectory is sent first, and simulators take turns. When the backlog is full, the
simulator with the most in it loses its oldest. The ledger counts that as `unsent`, under its name.
"""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ..agents.fields import EVALUATION, MAX_EPISODES, EndedEpisode
from ..agents.spec import RunSpec
from ..client import Client
from ..client.unsent import UnsentCounter
from ..core.stopping import Stop, Stopped
from ..core.vitals import Reading
from .recorders import Trajectory
from .rollout import Experience
from .sender import Sender

log = logging.getLogger(__name__)

_BYTES_PER_FIELD = 200
"""An array costs about this much memory beside its numbers."""
_SENT_TOGETHER = 16
_QUEUE_SHARE = 4
"""An on-policy lot is at most this fraction of a batch, since it grows stale at a full table."""
_MAX_UPDATES_HELD = 4
"""An on-policy trajectory is dropped once it has waited through more updates than this."""
_LAST_SEND_SECONDS = 0.5


class _Held(NamedTuple):
    trajectory: Trajectory
    size: int


class Backlog:
    """A backlog takes experience at any rate, and sends what it can from a thread."""

    def __init__(self, client: Client, spec: RunSpec) -> None:
        self._bytes = 0
        self._unsent = UnsentCounter(client, spec.table_of(""))
        self._spec = spec
        self._count = self._version = 0
        self._by_name: dict[str, deque[_Held]] = {}
        """Each simulator's trajectories are oldest first. The next one to send comes first."""
        self._episodes: deque[tuple[int, EndedEpisode]] = deque(maxlen=10 * MAX_EPISODES)
        self._evaluations: deque[tuple[int, EndedEpisode]] = deque(maxlen=MAX_EPISODES)
        self._lot: list[Trajectory] = []
        self._accepted_before_lot = 0
        self._changed = threading.Condition()
        self._closed = Stop()
        self._failure: Exception | None = None
        self._sender = Sender(client, spec, self._closed)
        self._thread = threading.Thread(target=self._keep_sending, name="backlog", daemon=True)
        self._thread.start()

    def add(self, experience: Experience) -> None:
        """Takes experience without waiting. Raises if replay has refused any."""
        if self._failure:
            raise self._failure
        if not (experience.trajectories or experience.episodes):
            return
        with self._changed:
            for copy, episode in experience.episodes:
                episodes = self._evaluations if EVALUATION in episode.metrics else self._episodes
                episodes.append((copy, episode))
            for trajectory in experience.trajectories:
                self._hold(trajectory)
            if self._is_over_its_bounds() and self._spec.plan.is_replayed:
                log.warning(
                    "Simulators are ahead of the learner by more than env.backlog_bytes, so their "
                    "oldest steps are dropped."
                )
            while self._is_over_its_bounds():
                most = max(map(len, self._by_name.values()))
                for name in [name for name, own in self._by_name.items() if len(own) == most]:
                    if self._is_over_its_bounds():
                        self._remove(name, is_newest=False)
                        self._unsent.add(name)
            self._changed.notify_all()

    def _hold(self, trajectory: Trajectory) -> None:
        # A field is a view, which would keep all the trajectories that finished with it in memory.
        fields = {name: values.copy() for name, values in trajectory.fields.items()}
        size = sum(values.nbytes + _BYTES_PER_FIELD for values in fields.values())
        held = _Held(trajectory._replace(fields=fields), size)
        self._by_name.setdefault(trajectory.producer, deque()).append(held)
        self._count += 1
        self._bytes += size

    def _is_over_its_bounds(self) -> bool:
        """Returns whether to drop. Beyond one batch, on-policy data would be stale when used.

        Simulators in step all finish their trajectories at once, so each may still keep one.
        """
        if self._spec.plan.is_on_policy and self._count > max(self._batch_size, len(self._by_name)):
            return True
        return self._count > 1 and self._bytes > self._spec.env.backlog_bytes

    @property
    def _batch_size(self) -> int:
        return int(self._spec.agent["batch_steps"]) // self._spec.actor.unroll

    def _remove(self, name: str, is_newest: bool) -> Trajectory:
        """Removes one of a simulator's trajectories, and gives it the last turn."""
        own = self._by_name.pop(name)
        held = own.pop() if is_newest else own.popleft()
        if own:
            self._by_name[name] = own
        self._count -= 1
        self._bytes -= held.size
        return held.trajectory

    def note_weights(self, spec: RunSpec, version: int) -> None:
        """Notes the newest weights. What is sent from now on is for the learner that made them."""
        with self._changed:
            self._version = version
            self._spec = self._sender.spec = spec

    def _keep_sending(self) -> None:
        try:
            with contextlib.suppress(Stopped):
                while True:
                    self._sender.send_now(self._next_lot())
        except Exception as error:
            self._failure = error

    def _next_lot(self) -> Experience:
        with self._changed:
            self._lot = []
            self._accepted_before_lot = self._sender.accepted
            self._changed.notify_all()
            while True:
                self._closed.check()
                self._fill_lot()
                has_episodes = self._episodes or self._evaluations
                if self._lot or (has_episodes and self._spec.plan.is_replayed):
                    break
                self._changed.wait()
            # Only the last episodes of a message keep their metrics, which mark an evaluation.
            episodes = [*self._episodes, *self._evaluations]
            self._episodes.clear()
            self._evaluations.clear()
            return Experience(self._lot, episodes)

    def _fill_lot(self) -> None:
        spec = self._spec
        size = (
            max(1, self._batch_size // _QUEUE_SHARE) if spec.plan.is_on_policy else _SENT_TOGETHER
        )
        while self._by_name and len(self._lot) < size:
            name = next(iter(self._by_name))
            trajectory = self._remove(name, is_newest=True)
            if self._is_stale(trajectory):
                self._unsent.add(name)
            else:
                trajectory.fields["run"][:] = spec.tag
                self._lot.append(trajectory)

    def _is_stale(self, trajectory: Trajectory) -> bool:
        versions = trajectory.fields["policy_version"]
        if versions.min() < self._spec.tag:  # a tag is the first version that the learner takes
            return True
        if not self._spec.plan.is_on_policy or self._version - versions.max() <= _MAX_UPDATES_HELD:
            return False
        if len(self._by_name) > self._batch_size:
            log.warning(
                "There are more simulators than a batch has room for, so many steps are dropped. "
                "Set actor.envs to their number."
            )
        return True

    def readings(self) -> Iterator[Reading]:
        yield Reading("headrace_simulator_backlog_bytes", "Experience that waits.", self._bytes)
        yield Reading(
            "headrace_simulator_unsent_total", "Trajectories dropped.", self._unsent.total
        )

    def close(self) -> None:
        """Sends what replay takes at once, and counts the rest as unsent."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._count or self._lot), _LAST_SEND_SECONDS)
            self._closed.request("closed")
            self._changed.notify_all()
        self._thread.join()
        self._sender.close()
        left = self._lot[self._sender.accepted - self._accepted_before_lot :]
        for trajectory in (*left, *(held[0] for own in self._by_name.values() for held in own)):
            self._unsent.add(trajectory.producer)
        self._unsent.close()
