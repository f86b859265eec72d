"""The life of a rank: it joins the others, restores, trains, and on rank 0 always sums up."""

import contextlib
import logging
from collections.abc import Callable

import torch

from ..agents.threads import learner_threads
from ..client import Client
from ..core.errors import ConfigError, HeadraceError
from ..core.machine import usable_cores
from ..core.stopping import Stop, Stopped
from ..core.vitals import Vitals
from ..experiment.job import Job
from ..nets.devices import choose_device, uses_bf16
from ..runs.progress import Progress, Summary
from .distributed.placement import Placement
from .distributed.ranks import Ranks
from .hooks.telemetry import RankTelemetry
from .loop import Loop
from .model import Model
from .records import Records
from .restore import restore

log = logging.getLogger(__name__)


def run_learner(
    job: Job,
    place: Placement,
    client: Client,
    stop: Stop,
    report: Callable[[Progress], None],
    vitals: Vitals,
) -> Summary | None:
    """Only rank 0 has a summary, and only if it got as far as training."""
    device = choose_device(job.learner.device, "learner.device", place.local_rank)
    _check_placement(job, place, device)
    epochs, bf16 = job.algorithm.epochs, uses_bf16(job.spec.network, device)
    usual = learner_threads(job.spec, usable_cores(), place.local_size, epochs, bf16)
    threads = job.learner.threads or usual
    torch.set_num_threads(threads)
    records, end = None, ""
    try:
        with contextlib.suppress(Stopped):
            ranks = Ranks(place, device, stop, job.learner.timeout_seconds)
            with ranks.together():
                _check_same_job(job, ranks)
                model = Model(job, ranks, device, stop)
                start = restore(job, model, ranks)
                if ranks.rank == 0:
                    _announce(job, model, ranks)
                    records = Records(job, model, start, client, report)
                telemetry = RankTelemetry(client, ranks.rank, device, ranks.clock, records)
                vitals.read, vitals.is_ready = telemetry.readings, True
                with contextlib.closing(telemetry):
                    end = Loop(job, model, start.counters, ranks, records, stop).run(client)
    except Exception as error:
        if records:
            with contextlib.suppress(HeadraceError, OSError):  # the first failure is the cause
                records.finish(f"failed: {error}")
        raise
    return records.finish(end or stop.reason) if records else None


def _check_placement(job: Job, place: Placement, device: torch.device) -> None:
    if job.trajectories % place.size:
        raise ConfigError(
            f"{place.size} ranks cannot share a batch of {job.trajectories} trajectories equally. "
            f"Make algorithm.batch_steps a multiple of {place.size * job.spec.actor.unroll}."
        )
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
            raise ConfigError(f"Ranks 0 and {rank} have different settings. Give all the same.")


def _announce(job: Job, model: Model, ranks: Ranks) -> None:
    network = model.network
    log.info(
        "Training %s with %s: the %s network (%s parameters) on %s, in %s.",
        *(
            f"on {job.dataset.path}" if job.dataset else job.spec.env.id,
            job.algorithm.type,
            job.spec.network.type,
        ),
        f"{sum(weight.numel() for weight in network.parameters()):,}",
        network.device.type + (f" with {ranks.size} ranks" if ranks.size > 1 else ""),
        "bf16" if network.bf16 else "fp32",
    )
