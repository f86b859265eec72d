"""A rank's loop: agree on a batch, update, count, and call the hooks."""

from collections.abc import Sequence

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
    report = (mine.steps, mine.returns, mine.trajectories.lag, *source.validator.take_counts())
    lag = 0.0
    for size, theirs in zip(sizes, state.ranks.all_gather(report), strict=True):
        steps, returns, their_lag, non_finite, foreign = theirs
        counters.note_batch(steps, returns, non_finite, foreign)
        lag += their_lag * size / sum(sizes)
    counters.updates += 1
    counters.skipped_steps += int(metrics["skipped_steps"])
    state.pace.note(counters.steps)
    state.ranks.clock.steps += sizes[state.ranks.rank] * state.job.spec.actor.unroll
    state.ranks.clock.updates += 1
    return {**metrics, "policy_lag": lag, "starved_ranks": sizes.count(0)}
