"""Restores a starting learner's state, and claims the replay server for it."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from pydantic import TypeAdapter

from ..agents.config import DEMONSTRATIONS
from ..agents.starting import ensure_exploration, take_over
from ..client import Client
from ..client.fleet import Fleet, fetch_status
from ..core.errors import ConfigError, DeadlineError
from ..core.machine import process_name
from ..core.stopping import POLL_SECONDS, Stop, retry
from ..envs.names import patterns_for
from ..experiment.job import Job
from ..nets.tensors import unpack_state
from ..runs.checkpoints import (
    Checkpoint,
    CheckpointState,
    find_checkpoint,
    is_same_task,
    restore_newest,
)
from ..runs.folder import EVALUATIONS, TENSOR_FILES, read_scores
from ..runs.progress import Counters, WarmUp
from .model import Models, Snapshot
from .ranks import Ranks
from .state import RankState
from .warm_up import plan_warm_up

log = logging.getLogger(__name__)

_COUNTERS = TypeAdapter(Counters)

_DEAD_SECONDS = 6.0
"""A learner counts as dead once it has missed three heartbeats."""


class Start(NamedTuple):
    counters: Counters
    seconds: float
    checkpoint: Path | None


def restore(job: Job, models: Models, ranks: Ranks) -> Start:
    """Gives every rank the same first state: rank 0's new weights, or those of a checkpoint."""
    start = Start(Counters(), 0.0, None)
    tensors = dict.fromkeys(TENSOR_FILES, b"")
    if ranks.rank == 0 and job.resume:
        checkpoint = restore_newest(job.folder)
        state = checkpoint.state
        tensors = checkpoint.tensors
        start = Start(state.counters, state.seconds, checkpoint.path)
        log.info("Resuming from %s.", checkpoint.path)
        _note_changed_task(job, state)
    elif ranks.rank == 0:
        if job.start_from:
            start.counters.warm_up = _start_from(find_checkpoint(job.start_from), job, models)
        tensors = {name: Snapshot(part).to_bytes() for name, part in models.state().items()}
    state_by_file = {
        name: safetensors.torch.load(ranks.broadcast_bytes(tensors[name])) for name in tensors
    }
    with _explaining_misfit():
        models.load(state_by_file)
    counters = _COUNTERS.validate_json(ranks.broadcast_bytes(_COUNTERS.dump_json(start.counters)))
    return start._replace(counters=counters)


@contextlib.contextmanager
def _explaining_misfit() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, KeyError) as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"The network or algorithm no longer fits its state: {reason}") from None


def _start_from(earlier: Checkpoint, job: Job, models: Models) -> WarmUp | None:
    """Gives each model the policy of an earlier run, and returns the warm-up that they need."""
    log.info("Starting from the policy in %s.", earlier.path)
    spec = earlier.state.spec
    weights = unpack_state(safetensors.torch.load(earlier.tensors["policy"]))
    for name, model in models.by_policy.items():
        with _explaining_misfit():
            take_over(model.policy, spec.weights_of(name, weights), spec.policies[name])
        if not job.dataset:
            ensure_exploration(model.policy, spec)
    warm_up = plan_warm_up(job, model.agent, spec)
    if warm_up:
        steps = f"{warm_up.steps:,}"
        log.info("Only the critic learns for the first %s steps (learner.warmup_steps).", steps)
    return warm_up


def _note_changed_task(job: Job, stored: CheckpointState) -> None:
    """Begins a new task if this resume makes earlier scores unlike those that will follow."""
    counters = stored.counters
    then, now = stored.scoring, job.scoring
    is_same_env = is_same_task(stored.spec.env, job.spec_at(counters.stage).env)
    if then:
        is_same_env &= all(then.code.get(key, digest) == digest for key, digest in now.code.items())
        is_same_evaluation = then.evaluation == now.evaluation
    else:
        is_same_evaluation = bool(now.evaluation) == bool(read_scores(job.folder / EVALUATIONS))
    if not is_same_env:
        counters.recent_returns = []
    if not (is_same_env and is_same_evaluation):
        counters.task += 1
        changed = "evaluation" if is_same_env else "environment"
        log.info("The %s has changed, so `best` is chosen among new checkpoints.", changed)


def check_no_other_learner(client: Client, stop: Stop, seconds: float) -> Fleet:
    """Raises if another learner is training on this replay server, or else returns its status.

    A learner that was killed leaves its last heartbeat behind, so only a new one proves it alive.
    """
    ages: dict[str, float] = {}
    while True:
        fleet = fetch_status(client, seconds)
        others = {
            rank.name: rank.age_seconds
            for rank in fleet.ranks
            if rank.values.get("version") and rank.age_seconds < _DEAD_SECONDS
        }
        others.pop(process_name(), None)
        if not others:
            return fleet
        for name, age in others.items():
            if age < ages.get(name, 0):
                raise ConfigError(
                    f"The learner at {name} is training on this replay server. Stop it first, or "
                    "give this one another --replay."
                )
        ages = others
        stop.check()
        time.sleep(POLL_SECONDS)


def choose_first_version(state: RankState, stop: Stop) -> int:
    """Returns a version for the first weights that is above any that actors may have."""

    def attempt(seconds: float) -> int:
        """Asks replay from rank 0. All ranks vote, so that none seems lost while replay is down."""
        proposed = 0
        error = DeadlineError.after(seconds, "rank 0 to reach replay")
        if state.ranks.rank == 0:
            try:
                fleet = check_no_other_learner(state.client, stop, seconds)
                _check_tables(state.job, fleet)
                proposed = _next_version(
                    state, fleet, state.client.weights_version(timeout=seconds)
                )
                names = map(state.job.spec.table_of, state.job.spec.spaces.policy_names)
                tables = (fleet.tables.get(name) for name in names)
                is_empty = not any(table and table.queued for table in tables)
                state.has_lost_buffer = is_empty and state.counters.updates > 0
            except DeadlineError as timeout:
                error = timeout
        if version := state.ranks.vote(proposed)[0]:
            return version
        raise error

    return retry(attempt, stop, 1.0)


def _check_tables(job: Job, fleet: Fleet) -> None:
    if job.demonstrations and DEMONSTRATIONS not in fleet.tables:
        raise ConfigError(
            "Replay has no table for the demonstrations. Start it with the learner's settings."
        )
    spec = job.spec
    groups = spec.spaces.policies
    if len(groups) > 1 and any(spec.table_of(name) not in fleet.tables for name in groups):
        policies = json.dumps(patterns_for(spec.spaces))
        raise ConfigError(
            "Each policy needs a table, and replay builds no game to find them. Start it with "
            f"this among its settings: policies: {policies}"
        )


def _next_version(state: RankState, fleet: Fleet, on_server: int) -> int:
    counters = state.counters
    if state.job.algorithm.plan.is_replayed and 0 < counters.origin <= on_server:
        # The buffer is still there, and its lag is counted from these numbers. A snapshot may
        # be older than the weights of actors that lived on.
        on_actors = (int(actor.values.get("version", 0)) for actor in fleet.actors)
        return 1 + max(on_server, counters.origin + counters.updates, *on_actors)
    # A restarted server has forgotten the last version. The clock has not: no run makes an
    # update every millisecond.
    return max(on_server + 1, time.time_ns() // 1_000_000)
