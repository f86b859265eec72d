"""A rank's loop: agree on a batch, update, count, and call the callbacks."""

from collections.abc import Sequence

import torch

from ..agents.fields import EndedEpisode
from ..agents.spec import RunSpec
from .batches import RankBatch, make_rank_batch, placeholder
from .callbacks.base import Callback, Metrics
from .feeds import Feeds
from .sources import Source
from .state import RankState

_OF_ANY_POLICY = ("optimizer_steps", "skipped_steps", "threads")


def run_loop(state: RankState, feeds: Feeds, callbacks: Sequence[Callback]) -> str:
    """Returns why the run is over, unless it is stopped first."""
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


def _blank(spec: RunSpec, device: torch.device) -> RankBatch:
    return make_rank_batch(placeholder(spec), spec, device)


def _update(state: RankState, source: Source, batch: RankBatch | None, sizes: list[int]) -> Metrics:
    model = state.models.by_policy[state.policy]
    mine = batch or _blank(state.spec.policies[state.policy], model.device)
    mine.trajectories.lag = 0 if state.job.dataset else state.version - mine.mean_version
    metrics = model.update(mine.trajectories, sizes, state.counters)
    if len(state.models.by_policy) > 1:
        shared = (*_OF_ANY_POLICY, *type(state.job.algorithm).model_fields)
        suffixes = {k: f"/{state.policy}" * (k.partition("/")[0] not in shared) for k in metrics}
        metrics = {name + suffixes[name]: value for name, value in metrics.items()}
    counters = state.counters
    counts = source.validator.take_counts()
    report = (mine.steps, mine.episodes, mine.trajectories.lag, state.wished_end, *counts)
    lag = 0.0
    state.episodes = []
    for size, theirs in zip(sizes, state.ranks.all_gather(report), strict=True):
        steps, ended, their_lag, wished_end, non_finite, foreign = theirs
        episodes = [EndedEpisode(*each) for each in ended]
        counters.note_batch(steps, [(e.stage, e.total) for e in episodes], non_finite, foreign)
        state.episodes += episodes
        state.agreed_end = state.agreed_end or wished_end
        lag += their_lag * size / sum(sizes)
    counters.note_update(model.name)
    counters.skipped_steps += int(metrics["skipped_steps"])
    state.pace.note(counters.steps)
    state.ranks.clock.steps += sizes[state.ranks.rank] * state.job.spec.actor.unroll
    state.ranks.clock.updates += 1
    return {**metrics, "policy_lag": lag, "starved_ranks": sizes.count(0)}
