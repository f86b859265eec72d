"""A rank's loop: agree on a batch, update, count, and call the hooks."""

from collections.abc import Sequence

from ..agents.episodes import EndedEpisode
from .data.batch import RankBatch, make_rank_batch
from .data.prefetcher import Prefetcher
from .data.source import Source
from .data.validator import placeholder
from .distributed.barrier import StragglerBarrier
from .hooks.hook import Hook, Metrics
from .state import RankState


def run_loop(
    state: RankState, source: Source, prefetcher: Prefetcher, hooks: Sequence[Hook]
) -> str:
    """Returns why the run is over, unless it is stopped first."""
    clock = state.ranks.clock
    barrier = StragglerBarrier(state.ranks, source.patience_seconds)
    while not (reason := source.why_over()):
        clock.begin("waiting")
        batch, sizes = barrier.wait(prefetcher.take, source.is_dry)
        clock.begin("update")
        metrics = _update(state, source, batch, sizes) if source.admit(batch) else None
        source.settle(batch)
        clock.begin("other")
        if batch:
            prefetcher.release()
        del batch
        state.version += 1
        if metrics:
            for hook in hooks:
                hook.after_update(metrics)
    for hook in hooks:
        hook.finish()
    return reason


def _update(state: RankState, source: Source, batch: RankBatch | None, sizes: list[int]) -> Metrics:
    mine = batch or make_rank_batch(placeholder(state.spec), state.spec, state.model.device)
    mine.trajectories.lag = 0 if state.job.dataset else state.version - mine.mean_version
    metrics = state.model.update(mine.trajectories, sizes, state.counters)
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
    counters.updates += 1
    counters.skipped_steps += int(metrics["skipped_steps"])
    state.pace.note(counters.steps)
    state.ranks.clock.steps += sizes[state.ranks.rank] * state.job.spec.actor.unroll
    state.ranks.clock.updates += 1
    return {**metrics, "policy_lag": lag, "starved_ranks": sizes.count(0)}
