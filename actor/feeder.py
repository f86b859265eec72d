"""The life of a feeder: it sends the episodes that the learner orders. It needs no torch."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import TypeVar

from ..agents.config import ORDERS, TABLE
from ..client import Client, DeadlineError, Writer
from ..core.errors import ConfigError
from ..core.stopping import POLL_SECONDS, Stop, Stopped, retry
from ..core.vitals import Vitals
from ..offline.config import DataConfig
from ..offline.dataset import open_dataset
from ..offline.episodes import DamagedEpisodeError, cut, damage_marker
from .sender import REPORT_AFTER_SECONDS, abandon
from .telemetry import ActorTelemetry
from .watcher import FINISHED, Publication, Superseded, Watcher

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def run_feeder(
    client: Client, source: str, exit_when_finished: bool, stop: Stop, vitals: Vitals
) -> None:
    watcher = Watcher(client, decode=None)
    telemetry = ActorTelemetry(client)
    vitals.read = telemetry.readings
    vitals.is_ready = True
    try:
        joined = watcher.wait_for_a_run(stop, exit_when_finished)
        while not joined.finished:
            with contextlib.suppress(Superseded):
                _Feeder(source, joined, watcher, telemetry, stop).run(client)
            joined = watcher.newest() or joined
        stop.request(FINISHED)
    except Stopped:
        pass
    finally:
        telemetry.close()
        client.close()
        watcher.thread.join(timeout=2)


class _Feeder:
    def __init__(
        self,
        source: str,
        run: Publication,
        watcher: Watcher,
        telemetry: ActorTelemetry,
        stop: Stop,
    ) -> None:
        if not (size := run.spec.dataset):
            raise ConfigError("This run has no dataset. Start `headrace actor` for it.")
        # The learner decides how much may be lost.
        dataset = open_dataset(DataConfig(path=source, max_lost=1, **dict(size.columns)))
        dataset.check(run.spec.spaces)
        if (dataset.episodes, dataset.steps) != (size.episodes, size.steps):
            raise ConfigError(
                f"This dataset has {dataset.steps:,} steps in {dataset.episodes:,} episodes, and "
                f"the learner's has {size.steps:,} in {size.episodes:,}. Give both the same."
            )
        self._dataset = dataset
        self._run = run
        self._watcher = watcher
        self._telemetry = telemetry
        self._stop = stop

    def run(self, client: Client) -> None:
        """Sends the ordered episodes.

        Orders are acknowledged by taking the next ones, so a dead feeder's go to another.
        """
        writer = client.writer(TABLE)
        tag = self._run.spec.tag
        with client.batches(ORDERS, 1, prefetch=0) as orders, contextlib.ExitStack() as stack:
            stack.callback(abandon, writer)
            while True:
                self._telemetry.clock.begin("table_full")
                for run, order, episode in self._retry(orders.next).data["order"][0].tolist():
                    if run > tag:  # its spec is on its way
                        self._retry(self._idle)
                    if run == tag:
                        self._send(writer, order, episode)
                self._write(writer, writer.flush)

    def _send(self, writer: Writer, order: int, number: int) -> None:
        spec = self._run.spec
        name = self._telemetry.name
        clock = self._telemetry.clock
        clock.begin("environment")
        try:
            episode = self._dataset.read(number, spec.spaces)
            pieces = cut(episode, spec, order, name)
            steps = len(episode.rewards)
        except DamagedEpisodeError as error:
            log.warning("Skipping the damaged episode %d: %s", number, error)
            pieces = iter([damage_marker(spec, order, error.steps, name)])
            steps = 0

        for piece in pieces:
            self._write(writer, functools.partial(writer.put, piece, steps=spec.actor.unroll))
        clock.steps += steps
        clock.updates += 1

    def _write(self, writer: Writer, call: Callable[..., None]) -> None:
        def timed(timeout: float) -> None:
            self._telemetry.clock.begin("table_full" if writer.stats().waiting_for else "sending")
            call(timeout=timeout)

        self._retry(timed)

    def _idle(self, timeout: float) -> None:
        self._watcher.thread.join(timeout)
        raise DeadlineError.after(timeout, "the spec of a new run")

    def _retry(self, call: Callable[..., Result]) -> Result:
        def attempt(seconds: float) -> Result:
            if self._watcher.newest() is not self._run:
                raise Superseded
            return call(timeout=seconds)

        return retry(attempt, self._stop, POLL_SECONDS, REPORT_AFTER_SECONDS)
