"""A run's first lines, which say what was chosen for its task."""

import logging
from collections.abc import Iterator

from ..agents.spec import RunSpec
from ..envs.interpretation import describe_choices
from ..experiment.job import Job
from ..nets.devices import uses_bf16
from .state import RankState

log = logging.getLogger(__name__)

_MOST_NAMED = 4


def announce(state: RankState) -> None:
    job = state.job
    device = state.models.device
    policies = [model.policy for model in state.models.by_policy.values()]
    log.info(
        "Training %s with %s: the %s network (%s parameters) on %s, in %s.",
        f"on {job.dataset.path}" if job.dataset else job.spec.env.id,
        job.algorithm.type,
        job.spec.network.type,
        f"{sum(weight.numel() for own in policies for weight in own.parameters()):,}",
        device.type + (f" with {state.ranks.size} ranks" if state.ranks.size > 1 else ""),
        "bf16" if uses_bf16(job.spec.network, device) else "fp32",
    )
    normalized = ["observations"] * any(policy.inputs.moments for policy in policies)
    normalized += ["rewards"] * job.algorithm.normalize_rewards
    log.info("%s Normalised: %s.", _describe_update(job), " and ".join(normalized) or "nothing")
    choices = (line for spaces in job.spec.spaces.each for line in describe_choices(spaces))
    for line in (*dict.fromkeys(choices), *_describe_game(job.spec)):
        log.info("%s", line)


def _describe_game(spec: RunSpec) -> Iterator[str]:
    for name, group in spec.spaces.policies.items():
        more = len(group.agents) - _MOST_NAMED
        agents = ", ".join(group.agents[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
        yield f"The policy {name!r} plays {agents} (policies)."
    if config := spec.self_play:
        yield (
            f"Self-play: {1 - config.current_share:.0%} of games are against a pool of up to "
            f"{config.pool_size} past versions, by which the policy is rated (self_play)."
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
