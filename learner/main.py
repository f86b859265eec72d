"""Runs a rank: it joins the others, restores and trains. Rank 0 sums up however the run ends."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from ..agents.config import DATASET
from ..agents.spec import RunSpec, learner_threads
from ..client import Client
from ..core.errors import ConfigError, DeadlineError, HeadraceError
from ..core.machine import usable_cores
from ..core.stopping import Ending, Stop, Stopped
from ..core.vitals import Vitals
from ..envs.layout import describe_choices
from ..experiment.job import Job
from ..nets.devices import choose_device, is_apple, make_deterministic, tune_convolutions, uses_bf16
from ..nets.fused import allow_kernel
from ..runs.progress import Pace, Progress, Summary
from .callbacks.base import Callback, GradientGuard, SelfPlay, Stages, TrimHeap, close_all
from .callbacks.best import BestWeights
from .callbacks.checkpoints import BufferSaver, Checkpoints
from .callbacks.evaluation import Evaluations
from .callbacks.loggers import Loggers
from .callbacks.metrics import EpisodeMetrics, MetricsLog, SimulatorEvaluations, Warnings
from .callbacks.monitor import Monitor, RankTelemetry, SummaryWriter
from .callbacks.publisher import WeightsPublisher
from .dataset import DatasetSource, HeldOutLoss
from .feeds import Feeds
from .hindsight import open_relabeller
from .loop import run_loop
from .model import Models
from .placement import Placement
from .ranks import Ranks
from .sources import BufferSource, LockstepSource, QueueSource, Reports, Source
from .startup import check_no_other_learner, choose_first_version, restore
from .state import RankState

log = logging.getLogger(__name__)

_FIRST_CHECK_SECONDS = 0.5
_MAX_AGENTS_NAMED = 4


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
    """Runs one rank, and returns the summary if this is rank 0 and it got as far as training.

    Rank 0 calls `on_start` once the run can no longer be refused, before it writes anything. It
    calls `on_logging`, with the number of updates so far, once metrics.jsonl can be followed. After
    a request to stop, it calls `on_saved` before it waits for any logger.
    """
    device = choose_device(job.learner.device, "learner.device", place.local_rank)
    _check_placement(job, place, device)
    # torchrun may have started another number of ranks than `learner.count`.
    block = math.gcd(job.spec.block, job.trajectories // place.size)
    job = dataclasses.replace(job, spec=job.spec.model_copy(update={"block": block}))
    tune_convolutions()
    if job.spec.lockstep:
        make_deterministic(device)
    torch.set_num_threads(max_threads(job, device, place.local_size))
    allow_kernel(at_once=bool(job.spec.lockstep))
    callbacks: list[Callback] = []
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
                        check_no_other_learner(client, stop, _FIRST_CHECK_SECONDS)
                    on_start()
                summary = _add_callbacks(callbacks, state, restored, report, on_saved, vitals, stop)
                if summary:
                    on_logging(counters.updates)
                reason = _train(state, callbacks, stop)
    except Exception as error:
        with contextlib.suppress(HeadraceError, OSError):  # the first failure is the cause
            close_all(callbacks, Ending.failed(error))
        raise
    close_all(callbacks, Ending.finished(reason) if reason else stop.reason)
    return summary.summary if summary else None


def max_threads(job: Job, device: torch.device, ranks_here: int = 1) -> int:
    """Returns the most CPU threads that a rank may use, with `ranks_here` on this machine."""
    bf16 = uses_bf16(job.spec.network, device)
    default = learner_threads(job.spec, usable_cores(), ranks_here, job.algorithm.epochs, bf16)
    return job.learner.threads or default


def _add_callbacks(
    callbacks: list[Callback],
    state: RankState,
    restored: Path | None,
    report: Callable[[Progress], None],
    on_saved: Callable[[Summary], None],
    vitals: Vitals,
    stop: Stop,
) -> SummaryWriter | None:
    """Adds the callbacks that need no answer from replay, and returns rank 0's summary writer.

    They are ordered so that an update is logged before any callback can end the run.
    """
    if state.ranks.rank:
        summary = None
        telemetry = RankTelemetry(state, None)
        callbacks += [TrimHeap(), telemetry, GradientGuard(state), Stages(state)]
    else:
        _log_setup(state)
        metrics = MetricsLog(state.job.folder, state.counters)
        warnings = Warnings(state)
        monitor = Monitor(state, warnings, report, stop)
        telemetry = RankTelemetry(state, monitor)
        is_replayed = state.job.algorithm.plan.is_replayed
        buffer = BufferSaver(state, warnings, stop) if is_replayed else None
        checkpoints = Checkpoints(state, restored, buffer)
        summary = writer = SummaryWriter(state, monitor, checkpoints)
        if state.models.pool and state.job.spec.self_play:
            every_updates = state.job.spec.self_play.every_updates
            callbacks.append(SelfPlay(state, state.models.pool, every_updates))
        callbacks += [TrimHeap(), warnings, EpisodeMetrics(state), monitor, telemetry]
        if state.job.spec.env.is_remote:
            callbacks.append(SimulatorEvaluations(state))
        callbacks += [metrics, GradientGuard(state), Stages(state), checkpoints, summary]
        if state.job.evaluation.every_steps:
            evaluations = Evaluations(state, checkpoints, metrics, warnings, stop)
            callbacks.insert(callbacks.index(metrics), evaluations)
        elif not (state.job.dataset or state.models.pool):
            callbacks.append(BestWeights(state, checkpoints))
        callbacks.append(
            Loggers(state, stop, lambda: on_saved(writer.summary) if writer.summary else None)
        )
    vitals.mark_start(telemetry.readings())
    vitals.read = telemetry.readings
    vitals.is_ready = True
    return summary


def _train(state: RankState, callbacks: list[Callback], stop: Stop) -> str:
    job = state.job
    state.first_version = state.version = choose_first_version(state, stop)
    state.counters.origin = state.counters.origin or state.version
    for callback in callbacks:
        callback.begin()
    with contextlib.ExitStack() as stack:
        feeds = stack.enter_context(contextlib.closing(Feeds(state, _open_sources(state, stack))))
        if job.dataset:
            callbacks.insert(0, HeldOutLoss(state, job.dataset, feeds.first))
        if state.ranks.rank == 0:
            publisher = WeightsPublisher(state, feeds.first, feeds.fail)
            callbacks.insert(-1, publisher)  # the loggers stay last
        return run_loop(state, feeds, callbacks)


def _open_sources(state: RankState, stack: contextlib.ExitStack) -> dict[str, Source]:
    """Opens each policy's table, in the way that the agent's plan asks for."""
    spec = state.job.spec
    names = spec.spaces.policy_names
    if spec.plan == DATASET:
        return {"": DatasetSource(state)}
    if spec.plan.is_replayed:
        reports = stack.enter_context(contextlib.closing(Reports(state)))
        relabeller = open_relabeller(state, stack) if spec.hindsight else None
        return {name: BufferSource(state, name, reports, relabeller) for name in names}
    source_class = LockstepSource if spec.lockstep else QueueSource
    return {name: source_class(state, name) for name in names}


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
    dataset_limits = job.dataset and (job.dataset.epochs, job.dataset.evaluate_updates)
    limits = (job.steps, job.updates, job.target_return, dataset_limits)
    settings = repr((job.spec, job.algorithm, job.curriculum, limits))
    first, *others = ranks.all_gather(settings)
    for rank, other in enumerate(others, start=1):
        if other != first:
            raise ConfigError(
                f"Ranks 0 and {rank} have different settings. Give all the same file: on a resume, "
                "the run's config.yaml."
            )


def _log_setup(state: RankState) -> None:
    job = state.job
    device = state.models.device
    policies = [model.policy for model in state.models.by_policy.values()]
    log.info(
        "Training %s with %s: the %s network (%s parameters) on %s, in %s.",
        f"on {job.dataset.path}" if job.dataset else job.spec.env.id,
        job.algorithm.type,
        job.spec.network.type,
        f"{sum(weight.numel() for policy in policies for weight in policy.parameters()):,}",
        device.type + (f" with {state.ranks.size} ranks" if state.ranks.size > 1 else ""),
        "bf16" if uses_bf16(job.spec.network, device) else "fp32",
    )
    normalized = ["observations"] if any(policy.inputs.moments for policy in policies) else []
    if job.algorithm.normalize_rewards:
        normalized.append("rewards")
    log.info("%s Normalised: %s.", _describe_update(job), " and ".join(normalized) or "nothing")
    choices = (line for spaces in job.spec.spaces.each for line in describe_choices(spaces))
    for line in (*dict.fromkeys(choices), *_describe_game(job.spec)):
        log.info("%s", line)


def _describe_game(spec: RunSpec) -> Iterator[str]:
    for name, group in spec.spaces.policies.items():
        agents = ", ".join(group.agents[:_MAX_AGENTS_NAMED])
        if (more := len(group.agents) - _MAX_AGENTS_NAMED) > 0:
            agents += f" and {more} more"
        yield f"The policy {name!r} plays {agents} (policies)."
    if config := spec.self_play:
        yield (
            f"Self-play: {1 - config.current_share:.0%} of games are against a pool of up to "
            f"{config.pool_size} past versions, by which the policy is rated (self_play)."
        )
        if config.sides:
            sides = (
                ", ".join(side[:_MAX_AGENTS_NAMED]) for side in config.sides[:_MAX_AGENTS_NAMED]
            )
            yield f"The sides are {' against '.join(sides)} (self_play.sides)."
    elif spec.spaces.nature == "mixed":
        yield (
            "Some agents' rewards are opposed, but have no constant sum. All learn at once, and "
            "each policy's own return says more than the mean (self_play)."
        )
    elif spec.spaces.policies:
        yield "All agents learn together, with no pool of past versions (self_play)."


def _describe_update(job: Job) -> str:
    config = job.algorithm
    rate = config.learning_rate
    epochs = f"{config.epochs} epochs" if config.epochs > 1 else "1 epoch"
    return (
        f"An update takes {config.batch_steps:,} steps, for {epochs} in minibatches of "
        f"{config.minibatch_steps:,}, with {config.optimizer} at a learning rate of {rate.start:g}"
        + ("." if rate.end is None else f" that moves to {rate.end:g}.")
    )
