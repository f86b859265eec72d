"""What limits a run, in words. This module does not import torch."""

import math
import statistics
from collections import defaultdict
from typing import Literal, NamedTuple, get_args

from ..client.fleet import Fleet, Member

_SPARE_CORES = 0.5
_LEAST_TAKEN_CORES = 0.4
_LEAST_TAKEN_SHARE = 0.1

Limit = Literal["actors", "learner", "replay", "network"]
LIMITS: tuple[Limit, ...] = get_args(Limit)
_BUSY = 0.6
_BUSY_SERVER = 0.5
_MOST_GROWTH = 4


class Machine(NamedTuple):
    """Amounts are in cores."""

    member: str
    """The name of one rank or actor on it."""
    cores: float
    idle: float
    taken: float
    """By programs that are no part of the run."""

    @property
    def is_full(self) -> bool:
        return self.idle < min(_SPARE_CORES, self.cores / 4)

    @property
    def is_contended(self) -> bool:
        least = max(_LEAST_TAKEN_CORES, _LEAST_TAKEN_SHARE * self.cores)
        return self.is_full and self.taken >= least

    def describe(self) -> str:
        return (
            f"The run's cores are taken: other programs use {self.taken:.1f} of the "
            f"{self.cores:g} that {self.member} has. Stop them, or give the run cores of its own."
        )


def machines_of(members: list[Member], fleet: Fleet) -> list[Machine]:
    """As each of `members` sees its machine. Shards count as the run's wherever they are."""
    ours: defaultdict[float, float] = defaultdict(float)
    for member in _measured(fleet.ranks + fleet.actors):
        ours[member.values["machine"]] += member.values["cpu/own"]
    shards = sum(view.busy_share for view in fleet.shards.values() if view)
    return [
        Machine(
            member=member.name,
            cores=member.values["cpu/cores"],
            idle=member.values["cpu/cores"] - member.values["cpu/busy"],
            taken=member.values["cpu/busy"] - ours[member.values["machine"]] - shards,
        )
        for member in _measured(members)
    ]


def most_contended(members: list[Member], fleet: Fleet) -> Machine | None:
    contended = [machine for machine in machines_of(members, fleet) if machine.is_contended]
    return max(contended, key=lambda machine: machine.taken / machine.cores, default=None)


def _measured(members: list[Member]) -> list[Member]:
    keys = {"machine", "cpu/cores", "cpu/own", "cpu/busy"}
    heard = (member for member in members if not member.is_silent and keys <= member.values.keys())
    return [member for member in heard if member.values["cpu/cores"] > 0]


class Diagnosis(NamedTuple):
    limit: Limit | None
    text: str
    actors_wanted: int
    """How many actors the learner could use."""


def mean_share(members: list[Member], activity: str) -> float | None:
    """The mean share of time in an activity, over members that have reported one."""
    key = f"time/{activity}"
    shares = [m.values[key] for m in members if not m.is_silent and key in m.values]
    return statistics.fmean(min(1, max(0, share)) for share in shares) if shares else None


def diagnose(fleet: Fleet) -> Diagnosis:
    """Returns what limits the run.

    In a sound pipeline one end is always busy, and that end is the limit. If both wait much of
    the time, it is lost between them: in replay if that is busy, and otherwise on the network.
    """
    count = sum(not actor.is_silent for actor in fleet.actors)
    as_now = max(1, count)
    if fleet.is_finished:
        return Diagnosis(None, "The run has finished.", 0)
    if missing := [address for address, view in fleet.shards.items() if view is None]:
        text = f"Replay is the limit: no answer from {', '.join(missing)}. Check it and its link."
        return Diagnosis("replay", text, as_now)
    if all(rank.is_silent for rank in fleet.ranks):
        return Diagnosis(None, "No learner is running. Start `headrace learner`.", 0)
    if not count:
        return Diagnosis("actors", "Actors are the limit: none is running. Start some.", 1)
    waiting = mean_share(fleet.ranks, "waiting")
    held = [mean_share(fleet.actors, activity) for activity in ("table_full", "sending")]
    if waiting is None:
        return Diagnosis(None, "It is too early to tell what limits the run.", as_now)
    if held[0] is None or held[1] is None:
        text = "Actors are the limit: none has taken a step yet. If that lasts, read their logs."
        return Diagnosis("actors", text, as_now)
    blocked = min(1, held[0] + held[1])
    evidence = (
        f"the learner waits for data {waiting:.0%} of the time, and actors wait {blocked:.0%}"
    )
    learner_busy = 1 - waiting
    actors_busy = 1 - blocked
    if max(learner_busy, actors_busy) < _BUSY:
        return _between(fleet, evidence, as_now, is_table_full=held[0] > held[1])
    ratio = min(_MOST_GROWTH, actors_busy / max(learner_busy, 1e-6))
    wanted = max(1, math.ceil(round(count * ratio, 1)))
    if learner_busy >= actors_busy:
        return Diagnosis(
            "learner", f"The learner is the limit: {evidence}. {_for_learner(fleet)}", wanted
        )
    return Diagnosis(
        "actors",
        f"Actors are the limit: {evidence}. {_for_actors(fleet, max(wanted, count + 1))}",
        wanted,
    )


def _between(fleet: Fleet, evidence: str, count: int, is_table_full: bool) -> Diagnosis:
    busy = max(view.busy_share for view in fleet.shards.values() if view)
    if busy >= _BUSY_SERVER:
        advice = "Add shards, give them a whole core each, or raise actor.unroll."
        text = f"Replay is the limit: {evidence}, while a shard is {busy:.0%} busy. {advice}"
        return Diagnosis("replay", text, count)
    advice = "Move the parts closer, use a faster link, or shrink the observations."
    if is_table_full:  # of trajectories on their way in or out
        advice += " If the links are fast, it is decoding: raise learner.prefetch, or add ranks."
    text = f"The network is the limit: {evidence}, while replay is only {busy:.0%} busy. {advice}"
    return Diagnosis("network", text, count)


def _for_learner(fleet: Fleet) -> str:
    if machine := most_contended(fleet.ranks, fleet):
        return machine.describe()
    if (in_step := mean_share(fleet.ranks, "ranks") or 0) > 0.3:
        return (
            f"Ranks spend {in_step:.0%} of it on each other: look for a slow rank or link, or "
            "raise algorithm.minibatch_steps."
        )
    used = [r.values["gpu_utilization"] for r in fleet.ranks if "gpu_utilization" in r.values]
    if used and (mean := statistics.fmean(used)) < 0.5:
        return f"Its GPUs are only {mean:.0%} busy: raise algorithm.minibatch_steps."
    is_full = not used and any(machine.is_full for machine in machines_of(fleet.ranks, fleet))
    more = "use more cores or a GPU" if is_full else "add ranks"
    return f"To go faster, {more}, lower algorithm.epochs or shrink the network."


def _for_actors(fleet: Fleet, wanted: int) -> str:
    if machine := most_contended(fleet.actors, fleet):
        return machine.describe()
    stepping, thinking = (mean_share(fleet.actors, a) or 0 for a in ("environment", "inference"))
    if mean_share(fleet.actors, "inference") == 0:  # only feeders run no network
        return f"Reading the dataset takes {stepping:.0%} of their time: run {wanted} feeders."
    if stepping < thinking and any("central_inference" in a.values for a in fleet.actors):
        return (
            f"They wait {thinking:.0%} of their time for central inference, so more of them may "
            "not help: give it a GPU or a second replica, or raise actor.envs."
        )
    if stepping >= thinking:
        remedy = f"Environments take {stepping:.0%} of their time: speed them up"
    else:
        remedy = f"Inference takes {thinking:.0%} of their time: raise actor.envs or use a GPU"
    return f"{remedy}, or run {wanted} actors."
