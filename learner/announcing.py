"""A run's first lines, which say what was chosen for its task."""

import logging

from ..envs.interpretation import describe_choices
from ..experiment.job import Job
from ..nets.devices import uses_bf16
from .state import RankState

log = logging.getLogger(__name__)


def announce(state: RankState) -> None:
    job = state.job
    device = state.model.device
    log.info(
        "Training %s with %s: the %s network (%s parameters) on %s, in %s.",
        f"on {job.dataset.path}" if job.dataset else job.spec.env.id,
        job.algorithm.type,
        job.spec.network.type,
        f"{sum(weight.numel() for weight in state.model.policy.parameters()):,}",
        device.type + (f" with {state.ranks.size} ranks" if state.ranks.size > 1 else ""),
        "bf16" if uses_bf16(job.spec.network, device) else "fp32",
    )
    normalized = ["observations"] * bool(state.model.policy.inputs.moments)
    normalized += ["rewards"] * job.algorithm.normalize_rewards
    log.info("%s Normalised: %s.", _describe_update(job), " and ".join(normalized) or "nothing")
    for line in describe_choices(job.spec.spaces):
        log.info("%s", line)


def _describe_update(job: Job) -> str:
    config = job.algorithm
    rate = config.learning_rate
    epochs = f"{config.epochs} epochs" if config.epochs > 1 else "1 epoch"
    return (
        f"An update takes {config.batch_steps:,} steps, for {epochs} in minibatches of "
        f"{config.minibatch_steps:,}, with {config.optimizer} at a learning rate of {rate.start:g}"
        + ("." if rate.end is None else f" that moves to {rate.end:g}.")
    )
