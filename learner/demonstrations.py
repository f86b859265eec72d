"""Keeps demonstrations in a table of their own, and fills a share of each batch from it.

That is the symmetric sampling of RLPD (Ball et al., 2023). An agent sees ordinary trajectories.
"""

import contextlib
import functools
import hashlib
import logging
import time
from collections.abc import Iterator

import numpy as np

from ..agents.config import DEMONSTRATIONS
from ..client import Batch, DeadlineError
from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.stopping import POLL_SECONDS, Stop, retry
from ..envs.rows import Arrays
from ..offline.demonstrations import (
    DemonstrationsConfig,
    open_demonstrations,
    read_episodes,
    to_trajectories,
)
from .batches import NO_KEY, HostBatch, Validator, join
from .state import RankState

log = logging.getLogger(__name__)

_PRODUCER = "demonstrations-"
"""A digest of the recorded trajectories follows this, in their producer's name."""
_CHECK_SECONDS = 5.0
_OVERRIDES_WAIT_SECONDS = 1.0


class _Uploader:
    """Rank 0's uploader puts the recorded episodes in the table, and again if replay loses any."""

    def __init__(self, state: RankState, config: DemonstrationsConfig) -> None:
        """Reads all the episodes once, so that damage is found before training."""
        self._client = state.client
        self._config = config
        self._spec = spec = state.spec
        self._extras = state.job.algorithm.extras(spec.spaces)
        self._dataset = open_demonstrations(config, spec.spaces)
        digest = hashlib.sha256(str(spec.tag).encode())
        self._count = 0
        for fields in self._read():
            self._count += 1
            for values in fields.values():
                digest.update(values.tobytes())
        if not self._count:
            raise ConfigError(f"{config.path} has no step whose next observation is known.")
        self.producer = _PRODUCER + digest.hexdigest()[:12]
        self._expected = self._count
        self._next_check = 0.0
        log.info(
            "Demonstrations of %s steps in %s episodes fill %.0f%% of each batch.",
            *(f"{self._dataset.steps:,}", f"{self._dataset.episodes:,}", 100 * config.share),
        )

    def _read(self) -> Iterator[Arrays]:
        episodes = read_episodes(self._dataset, self._spec.spaces, self._config.max_lost)
        return to_trajectories(episodes, self._spec, self._extras)

    def keep_stocked(self, closed: Stop) -> None:
        """Looks at the table now and then. Nothing says which ones it lost, so all go again."""
        if time.monotonic() < self._next_check:
            return
        if retry(self._stored, closed) < self._expected:
            self._upload(closed)
            self._expected = retry(self._stored, closed)
            if self._expected < self._count:
                raise ConfigError(
                    f"Only {self._expected / self._count:.0%} of the demonstrations fit in their "
                    "table. Raise demonstrations.max_bytes."
                )
        self._next_check = time.monotonic() + _CHECK_SECONDS

    def _stored(self, seconds: float) -> int:
        table = self._client.stats(timeout=seconds)[DEMONSTRATIONS]
        account = table.producers.get(self.producer)
        return account.accepted - sum(account.dropped.values()) if account else 0

    def _upload(self, closed: Stop) -> None:
        writer = self._client.writer(DEMONSTRATIONS, producer=self.producer)
        name = np.frombuffer(self.producer.encode(), np.uint8)
        try:
            for fields in self._read():
                fields["run"][0] = self._spec.tag
                put = functools.partial(
                    writer.put, fields | {"actor": name}, steps=self._spec.actor.unroll
                )
                retry(lambda seconds, put=put: put(timeout=seconds), closed)  # type: ignore[misc]
            retry(lambda seconds: writer.flush(timeout=seconds), closed)
        finally:
            with contextlib.suppress(TimeoutError):
                writer.close(timeout=POLL_SECONDS)


class Demonstrations:
    """This class mixes demonstrations into one rank's batches. All ranks build it together."""

    def __init__(self, state: RankState, config: DemonstrationsConfig, batch_size: int) -> None:
        self._client = state.client
        self._has_recording = bool(config.path)
        is_uploader = config.path and state.ranks.rank == 0
        self._uploader = _Uploader(state, config) if is_uploader else None
        self._producer = state.ranks.all_gather(self._uploader and self._uploader.producer)[0]
        self._size = max(1, round(config.share * batch_size))
        self._batches = self._client.batches(DEMONSTRATIONS, self._size, prefetch=1)
        self._validator = Validator(state.spec, state.job.learner.max_bad_updates * batch_size)
        self._wait_seconds = 0.0

    def mix_into(self, own: HostBatch, closed: Stop) -> HostBatch:
        """Returns the batch with demonstrations in place of a share of the agent's trajectories.

        They replace sampled trajectories, so the number of updates for each step is as without
        them, and does not change when the first override comes.
        """
        if not (shown := self._sample(closed)):
            return own
        shown = _thin(shown, len(own) - 1)
        overridden = shown.fixed.get("overridden", np.zeros_like(shown.fixed["terminated"]))
        own.fixed["demonstrated"] = np.zeros_like(own.fixed["terminated"])
        shown.fixed |= {
            # Around an override, the actions are the policy's own.
            "demonstrated": overridden | ~overridden.any(1, keepdims=True),
            "key": np.full(len(shown), NO_KEY),
            # With this, their importance weight is about the mean of the others'.
            "frequency": np.full((len(shown), 1), 1 / np.mean(1 / own.fixed["frequency"])),
            # They have no policy lag, and must not change the batch's.
            "policy_version": np.full_like(
                shown.fixed["policy_version"], own.fixed["policy_version"].mean()
            ),
        }
        return join([_thin(own, len(own) - len(shown)), shown])

    def _sample(self, closed: Stop) -> HostBatch | None:
        """Waits for recorded demonstrations, but not for overrides, of which there may be none."""
        if self._has_recording:
            return self._validate(retry(functools.partial(self._next, closed), closed))
        try:
            batch = self._batches.next(timeout=self._wait_seconds)
        except DeadlineError:
            self._wait_seconds = 0
            return None
        self._wait_seconds = _OVERRIDES_WAIT_SECONDS
        shown = self._validate(batch)
        # The first few overrides would otherwise be repeated to fill their whole share.
        return shown and _thin(shown, len(np.unique(batch.keys)) * 2)

    def _next(self, closed: Stop, seconds: float) -> Batch:
        if self._uploader:
            self._uploader.keep_stocked(closed)
        return self._batches.next(timeout=seconds)

    def _validate(self, batch: Batch) -> HostBatch | None:
        """Keeps the usable trajectories, and has replay draw the others no more."""
        shown = self._validator.validate(batch)
        is_valid = self._validator.kept
        is_kept = is_valid & ~self._are_replaced(batch)
        if len(unwanted := batch.keys[~is_kept]):
            with contextlib.suppress(DeadlineError):  # the next draw of each makes up for it
                zeros = np.zeros(len(unwanted))
                self._client.update_priorities(
                    DEMONSTRATIONS, unwanted, zeros, timeout=POLL_SECONDS
                )
        return shown and shown.select(is_kept[is_valid])

    def _are_replaced(self, batch: Batch) -> Array:
        """Returns which trajectories are of another recording, from before a resume."""
        names = (
            row.tobytes().rstrip(b"\0").decode(errors="replace") for row in batch.data["actor"]
        )
        return np.array([name.startswith(_PRODUCER) and name != self._producer for name in names])

    def close(self) -> None:
        self._batches.close()


def _thin(batch: HostBatch, count: int) -> HostBatch:
    """Keeps at most `count` trajectories, evenly spaced, since a sampler may give them in order."""
    if count >= len(batch):
        return batch
    keep = np.zeros(len(batch), np.bool_)
    keep[np.arange(count) * len(batch) // max(1, count)] = True
    return batch.select(keep)
