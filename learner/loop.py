"""Runs a rank's training loop: agree on a batch, update, count, and call the callbacks."""

from collections.abc import Sequence

import torch

from ..agents.fields import EVALUATION, EndedEpisode
from ..agents.spec import RunSpec
from .batches import NO_KEY, RankBatch, make_rank_batch, placeholder
from .callbacks.base import Callback, Metrics
from .feeds import Feeds
from .sources import Source
from .state import RankState

_SHARED_METRICS = ("optimizer_steps", "skipped_steps", "threads")
"""These metrics keep their plain names in a run with several policies."""


def run_loop(state: RankState, feeds: Feeds, callbacks: Sequence[Callback]) -> str:
    """Trains until the run is over, and returns why. Raises `Stopped` on a request to stop."""
    clock = state.ranks.clock
    while not (reason := feeds.first.why_over()):
        clock.begin("waiting")
        state.policy, batch, sizes = feeds.wait()
        source = feeds.sources[state.policy]
        clock.begin("update")
        metrics = _update(state, source, batch, sizes) if source.accept(batch) else None
        source.acknowledge(batch)
        clock.begin("other")
        if batch:
            feeds.prefetchers[state.policy].release()
        del batch
        state.version += 1
        if metrics:
            for callback in callbacks:
                callback.after_update(metrics)
    for callback in callbacks:
        callback.finish()
    return reason


def _placeholder_batch(spec: RunSpec, device: torch.device) -> RankBatch:
    return make_rank_batch(placeholder(spec), spec, device)


def _update(state: RankState, source: Source, batch: RankBatch | None, sizes: list[int]) -> Metrics:
    """Updates the current policy, and adds every rank's steps and episodes to the counters."""
    model = state.models.by_policy[state.policy]
    own = batch or _placeholder_batch(state.spec.policies[state.policy], model.device)
    own.trajectories.lag = 0 if state.job.dataset else state.version - own.mean_version
    metrics = model.update(own.trajectories, sizes, state.counters)
    if len(state.models.by_policy) > 1:
        shared = (*_SHARED_METRICS, *type(state.job.algorithm).model_fields)
        metrics = {
            name if name.partition("/")[0] in shared else f"{name}/{state.policy}": value
            for name, value in metrics.items()
        }
    if state.job.demonstrations and own.keys is not None:
        metrics["demonstration_share"] = float((own.keys == NO_KEY).mean())
    counters = state.counters
    counts = source.validator.take_counts()
    report = (own.steps, own.episodes, own.trajectories.lag, state.requested_end, *counts)
    lag = 0.0
    state.episodes, state.evaluation_episodes = [], []
    for size, rank_report in zip(sizes, state.ranks.all_gather(report), strict=True):
        steps, ended, rank_lag, requested_end, non_finite, foreign = rank_report
        played = [EndedEpisode(*each) for each in ended]
        episodes = [each for each in played if EVALUATION not in each.metrics]
        state.evaluation_episodes += [each for each in played if EVALUATION in each.metrics]
        counters.note_batch(steps, [(e.stage, e.total) for e in episodes], non_finite, foreign)
        state.episodes += episodes
        state.agreed_end = state.agreed_end or requested_end
        lag += rank_lag * size / sum(sizes)
    counters.note_update(model.name)
    counters.skipped_steps += int(metrics["skipped_steps"])
    state.pace.note(counters.steps)
    state.ranks.clock.steps += sizes[state.ranks.rank] * state.job.spec.actor.unroll
    state.ranks.clock.updates += 1
    return {**metrics, "policy_lag": lag, "starved_ranks": sizes.count(0)}
