"""The learner: takes batches, updates the policy, publishes it and keeps the run folder."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from ..client import Batch, Batches, Client
from ..core.errors import ConfigError, HeadraceError
from ..core.machine import usable_cores
from ..core.patience import patiently
from ..core.stopping import Stop, Stopped
from ..policy.networks import make_policy
from ..policy.precision import uses_bf16
from ..policy.spec import TABLE
from ..policy.threads import learner_threads
from .checkpoints import save_checkpoint
from .config import Job
from .metrics_log import MetricsLog
from .monitor import Monitor
from .ppo import Ppo
from .progress import Counters, Pace, Progress, Summary
from .publisher import Publisher
from .run_folder import write_summary

log = logging.getLogger(__name__)

BATCHES_IN_REPLAY = 2
"""One that is being trained on and one that is being collected. More would only add lag."""
# On a CPU, small chunks stay in cache, and keep a request to stop from waiting for a minibatch.
_CPU_CHUNKS = {"mlp": 8192, "nature": 256, "impala": 64}
_CUDA_CHUNK = 4096


def run_learner(
    job: Job, client: Client, stop: Stop, report: Callable[[Progress], None]
) -> Summary:
    with contextlib.closing(Monitor(client, report)) as monitor:
        return _Learner(job, client, stop, monitor).run()


def make_ppo(job: Job, stop: Stop) -> Ppo:
    spec, wanted = job.spec, job.learner.device
    if wanted == "cuda" and not torch.cuda.is_available():
        raise ConfigError("learner.device is cuda, but torch sees no GPU. Set it to auto or cpu.")
    device = torch.device("cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu")
    torch.set_num_threads(job.learner.threads or learner_threads(spec, usable_cores()))
    torch.manual_seed(spec.seed)
    torch.backends.cudnn.benchmark = True
    chunk = _CUDA_CHUNK if device.type == "cuda" else _CPU_CHUNKS[spec.network.type]
    bf16 = uses_bf16(spec.network, device)
    log.info(
        "Training %s with the %s network on %s, in %s.",
        *(spec.env.id, spec.network.type, device, "bf16" if bf16 else "fp32"),
    )
    return Ppo(make_policy(spec.network, spec.spaces), job.ppo, device, bf16, chunk, stop.check)


class _Learner:
    def __init__(self, job: Job, client: Client, stop: Stop, monitor: Monitor) -> None:
        self._job, self._client, self._stop, self._monitor = job, client, stop, monitor
        self._ppo, self._counters, self._pace = make_ppo(job, stop), Counters(), Pace()
        self._version = 0
        self._checkpoint: Path | None = None
        self._next_checkpoint = time.monotonic() + job.learner.checkpoint_seconds

    def run(self) -> Summary:
        try:
            with contextlib.suppress(Stopped):
                self._train()
        except Exception as error:
            self._finish(f"failed: {error}")
            raise
        return self._finish(self._stop.reason)

    def _train(self) -> None:
        job, client, stop, policy = self._job, self._client, self._stop, self._ppo.policy
        # Actors of an earlier run follow only higher versions, and a restarted server has
        # forgotten theirs. The clock has not: no run makes an update every millisecond.
        earlier = patiently(lambda seconds: client.weights_version(timeout=seconds), stop, 1.0)
        first = max(earlier + 1, time.time_ns() // 1_000_000)
        spec = job.spec.model_copy(update={"first_version": first})
        size = job.ppo.batch_steps // job.spec.actor.unroll
        max_steps = BATCHES_IN_REPLAY * job.ppo.batch_steps
        with (
            contextlib.closing(MetricsLog(job.folder)) as metrics,
            contextlib.closing(Publisher(client, spec)) as publisher,
            client.batches(TABLE, size, prefetch=1, max_steps=max_steps) as batches,
        ):
            while True:
                finished = self._end_if_done()
                publisher.publish(policy, finished)
                self._version = publisher.version
                stop.check()
                if time.monotonic() >= self._next_checkpoint:
                    self._save()
                started = time.monotonic()
                batch = self._next_batch(batches, first)
                waited = time.monotonic() - started
                figures = self._learn(batch)
                metrics.write(self._counters.steps, figures | {"wait_seconds": waited})
                del batch

    def _end_if_done(self) -> bool:
        job, counters = self._job, self._counters
        if counters.has_reached(job.target_return):
            self._stop.request(f"reached the target return of {job.target_return:g}")
        elif counters.steps >= job.steps:
            self._stop.request(f"reached the limit of {job.steps:,} steps")
        else:
            return False
        return True

    def _next_batch(self, batches: Batches, first_version: int) -> Batch:
        while True:
            batch = patiently(
                lambda seconds: batches.next(timeout=seconds), self._stop, report_after=60
            )
            versions = batch.policy_versions
            if first_version <= versions.min() and versions.max() <= self._version:
                return batch
            log.debug("Skipped a batch with trajectories of another run.")

    def _learn(self, batch: Batch) -> dict[str, float | None]:
        counters, pace, monitor = self._counters, self._pace, self._monitor
        lag = float((self._version - batch.data["policy_version"]).mean())
        losses = self._ppo.update(batch)
        if broken := [name for name, value in losses.items() if not math.isfinite(value)]:
            raise HeadraceError(
                f"Update {counters.updates + 1} made {broken[0]} non-finite. Look for NaN or "
                "infinity in the environment's output, or lower ppo.learning_rate."
            )
        returns = batch.data["episode_return"]
        returns = returns[np.arange(returns.shape[1]) < batch.lengths["episode_return"][:, None]]
        counters.steps += int(batch.steps.sum())
        counters.updates += 1
        counters.episodes += len(returns)
        counters.recent_returns.extend(returns.tolist())
        pace.note(counters.steps)
        monitor.note(
            steps=counters.steps,
            mean_return=counters.mean_return,
            steps_per_second=pace.steps_per_second,
            policy_lag=lag,
        )
        clock = {"updates": counters.updates, "seconds": pace.seconds()}
        progress = {name: v for name, v in vars(monitor.progress).items() if name != "steps"}
        return {**clock, "episodes": counters.episodes, **progress, **losses}

    def _save(self) -> None:
        job = self._job
        if self._counters.updates:
            self._checkpoint = save_checkpoint(job, self._ppo, self._counters, self._version)
        self._next_checkpoint = time.monotonic() + job.learner.checkpoint_seconds

    def _finish(self, reason: str) -> Summary:
        self._save()
        counters, folder = self._counters, self._job.folder
        summary = Summary(
            reason=reason,
            steps=counters.steps,
            updates=counters.updates,
            episodes=counters.episodes,
            seconds=self._pace.seconds(),
            steps_per_second=self._pace.steps_per_second,
            mean_return=counters.mean_return,
            checkpoint=str(self._checkpoint.relative_to(folder)) if self._checkpoint else None,
        )
        write_summary(folder, summary)
        return summary
