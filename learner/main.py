"""The life of a rank: it joins the others, restores, trains, and on rank 0 always sums up."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import torch

from ..agents.plans import BUFFER, DATASET, QUEUE, DataPlan
from ..agents.threads import learner_threads
from ..client import Client
from ..core.errors import ConfigError, DeadlineError, HeadraceError
from ..core.machine import usable_cores
from ..core.stopping import Stop, Stopped
from ..core.vitals import Vitals
from ..experiment.job import Job
from ..nets.devices import choose_device, is_apple, make_repeatable, uses_bf16
from ..runs.progress import Pace, Progress, Summary
from .announcing import announce
from .buffer_keeper import BufferKeeper
from .data.buffer import BufferSource
from .data.dataset import DatasetSource
from .data.feeds import Feeds
from .data.lockstep import LockstepSource
from .data.queue import QueueSource
from .data.source import Source
from .distributed.placement import Placement
from .distributed.ranks import Ranks
from .hooks.best import BestWeights
from .hooks.checkpoints import Checkpoints
from .hooks.curriculum import Stages
from .hooks.episodes import EpisodeFigures
from .hooks.evaluation import Evaluations
from .hooks.guard import GradientGuard
from .hooks.heap import TrimHeap
from .hooks.held_out import HeldOutLoss
from .hooks.hook import Hook, close_all
from .hooks.loggers import Loggers
from .hooks.metrics import MetricsLog
from .hooks.monitor import Monitor
from .hooks.publisher import WeightsPublisher
from .hooks.self_play import SelfPlay
from .hooks.summary import SummaryWriter
from .hooks.telemetry import RankTelemetry
from .hooks.warnings import Warnings
from .joining import check_no_other_learner, choose_first_version
from .loop import run_loop
from .models import Models
from .restore import restore
from .state import RankState

_QUICK_SECONDS = 0.5
_SOURCES: dict[DataPlan, Callable[[RankState], Source]] = {
    QUEUE: QueueSource,
    BUFFER: BufferSource,
    DATASET: DatasetSource,
}


def run_learner(
    job: Job,
    place: Placement,
    client: Client,
    stop: Stop,
    report: Callable[[Progress], None],
    vitals: Vitals,
    on_start: Callable[[], None] = lambda: None,
    on_logging: Callable[[int], None] = lambda updates: None,
    on_saved: Callable[[Summary], None] = lambda summary: None,
) -> Summary | None:
    """Runs one rank. Only rank 0 has a summary, and only if it got as far as training.

    It calls `on_start` once the run can no longer be refused, before it writes anything; and
    `on_logging`, with the updates made so far, once metrics.jsonl can be followed. After a
    request to stop, it calls `on_saved` before it waits for any logger.
    """
    device = choose_device(job.learner.device, "learner.device", place.local_rank)
    _check_placement(job, place, device)
    if job.spec.lockstep:
        make_repeatable(device)
    torch.set_num_threads(most_threads(job, device, place.local_size))
    hooks: list[Hook] = []
    summary = None
    reason = ""
    try:
        with contextlib.suppress(Stopped):
            ranks = Ranks(place, device, stop, job.learner.timeout_seconds)
            with ranks.together():
                _check_same_job(job, ranks)
                models = Models(job, ranks, device, stop)
                counters, seconds, restored = restore(job, models, ranks)
                pace = Pace(counters.steps, seconds)
                state = RankState(job, client, ranks, models, counters, pace, counters.updates)
                if ranks.rank == 0:
                    with contextlib.suppress(DeadlineError):  # replay may start later
                        check_no_other_learner(client, stop, _QUICK_SECONDS)
                    on_start()
                summary = _add_hooks(hooks, state, restored, report, on_saved, vitals, stop)
                if summary:
                    on_logging(counters.updates)
                reason = _train(state, hooks, stop)
    except Exception as error:
        with contextlib.suppress(HeadraceError, OSError):  # the first failure is the cause
            close_all(hooks, f"failed: {error}")
        raise
    close_all(hooks, reason or stop.reason)
    return summary.summary if summary else None


def most_threads(job: Job, device: torch.device, ranks_here: int = 1) -> int:
    bf16 = uses_bf16(job.spec.network, device)
    usual = learner_threads(job.spec, usable_cores(), ranks_here, job.algorithm.epochs, bf16)
    return job.learner.threads or usual


def _add_hooks(
    hooks: list[Hook],
    state: RankState,
    restored: Path | None,
    report: Callable[[Progress], None],
    on_saved: Callable[[Summary], None],
    vitals: Vitals,
    stop: Stop,
) -> SummaryWriter | None:
    """Adds the hooks that need no answer from replay.

    An update is logged before a later hook can end the run.
    """
    if state.ranks.rank:
        summary = None
        telemetry = RankTelemetry(state, None)
        hooks += [TrimHeap(), telemetry, GradientGuard(state), Stages(state)]
    else:
        announce(state)
        metrics = MetricsLog(state.job.folder, state.counters)
        warnings = Warnings(state)
        monitor = Monitor(state, warnings, report, stop)
        telemetry = RankTelemetry(state, monitor)
        buffer = (
            BufferKeeper(state, warnings, stop) if state.job.algorithm.plan.is_replayed else None
        )
        checkpoints = Checkpoints(state, restored, buffer)
        summary = writer = SummaryWriter(state, monitor, checkpoints)
        if state.models.pool and state.job.spec.self_play:
            hooks.append(SelfPlay(state, state.models.pool, state.job.spec.self_play.every_updates))
        hooks += [TrimHeap(), warnings, EpisodeFigures(state), monitor, telemetry]
        hooks += [metrics, GradientGuard(state), Stages(state), checkpoints, summary]
        if state.job.evaluation.every_steps:
            hooks.insert(hooks.index(metrics), Evaluations(state, checkpoints, metrics, stop))
        elif not (state.job.dataset or state.models.pool):
            hooks.append(BestWeights(state, checkpoints))
        hooks.append(
            Loggers(state, stop, lambda: on_saved(writer.summary) if writer.summary else None)
        )
    vitals.mark_start(telemetry.readings())
    vitals.read = telemetry.readings
    vitals.is_ready = True
    return summary


def _train(state: RankState, hooks: list[Hook], stop: Stop) -> str:
    job = state.job
    state.first_version = state.version = choose_first_version(state, stop)
    state.counters.origin = state.counters.origin or state.version
    for hook in hooks:
        hook.begin()
    with contextlib.closing(Feeds(state, _open_sources(state))) as feeds:
        if job.dataset:
            hooks.insert(0, HeldOutLoss(state, job.dataset, feeds.first))
        if state.ranks.rank == 0:
            hooks.insert(-1, WeightsPublisher(state, feeds.first, feeds.fail))  # loggers stay last
        return run_loop(state, feeds, hooks)


def _open_sources(state: RankState) -> dict[str, Source]:
    spec = state.job.spec
    if spec.spaces.policies:
        return {name: QueueSource(state, name) for name in spec.spaces.policies}
    return {"": (LockstepSource if spec.lockstep else _SOURCES[state.job.algorithm.plan])(state)}


def _check_placement(job: Job, place: Placement, device: torch.device) -> None:
    if job.trajectories % place.size:
        raise ConfigError(
            f"{place.size} ranks cannot share a batch of {job.trajectories} trajectories equally. "
            f"Make algorithm.batch_steps a multiple of {place.size * job.spec.actor.unroll}."
        )
    if job.spec.lockstep and job.spec.lockstep.ranks != place.size:
        raise ConfigError(
            f"With learner.fixed_lag, set learner.count to {place.size}, for the server too."
        )
    if is_apple(device) and place.size > 1:
        raise ConfigError("Ranks cannot share an Apple GPU. Start one, or use the CPU.")
    if device.type == "cuda" and place.local_size > (gpus := torch.cuda.device_count()):
        raise ConfigError(
            f"{place.local_size} ranks need a GPU each, and this machine has {gpus}. "
            "Start fewer, or set learner.device to cpu."
        )


def _check_same_job(job: Job, ranks: Ranks) -> None:
    passes = job.dataset and (job.dataset.epochs, job.dataset.evaluate_updates)
    limits = (job.steps, job.updates, job.target_return, passes)
    mine = repr((job.spec, job.algorithm, job.curriculum, limits))
    first, *others = ranks.all_gather(mine)
    for rank, theirs in enumerate(others, start=1):
        if theirs != first:
            raise ConfigError(
                f"Ranks 0 and {rank} have different settings. Give all the same, and on a resume, "
                "the `format` of the run's config.yaml too."
            )
