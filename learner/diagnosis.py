"""Finds a run's bottleneck from the heartbeats of its processes, and says what to do about it.

This module does not import torch.
"""

import math
import statistics
from collections import defaultdict
from typing import Literal, NamedTuple, get_args

from ..client.fleet import Fleet, Member

Limit = Literal["actors", "learner", "replay", "network"]
LIMITS: tuple[Limit, ...] = get_args(Limit)

_BUSY_SHARE = 0.6
"""The learner or the actors count as busy if they work for this share of their time."""
_BUSY_SHARD_SHARE = 0.5
_MAX_ACTOR_GROWTH = 4
"""The advice multiplies the number of actors by at most this."""
_SIMULATORS_TO_FILL_AN_ACTOR = 32
"""With fewer, an actor looks busy only because its batches are small."""
_MIN_IDLE_CORES = 0.5
_MIN_TAKEN_CORES = 0.4
_MIN_TAKEN_SHARE = 0.1


class Diagnosis(NamedTuple):
    limit: Limit | None
    text: str
    actors_wanted: int
    """The number of actors that the learner could keep up with."""


def diagnose(fleet: Fleet) -> Diagnosis:
    """Returns what limits the run.

    In a healthy pipeline either the actors or the learner are busy, and the busier side is the
    limit. If both wait much of the time, the time is lost between them: in replay if a shard is
    busy, and otherwise on the network.
    """
    count = sum(not actor.is_silent for actor in fleet.actors)
    unchanged = max(1, count)
    if fleet.is_finished:
        return Diagnosis(None, "The run has finished.", 0)
    if missing := [address for address, view in fleet.shards.items() if view is None]:
        text = f"Replay is the limit: no answer from {', '.join(missing)}. Check it and its link."
        return Diagnosis("replay", text, unchanged)
    if all(rank.is_silent for rank in fleet.ranks):
        return Diagnosis(None, "No learner is running. Start `headrace learner`.", 0)
    if not count:
        return Diagnosis("actors", "Actors are the limit: none is running. Start some.", 1)
    waiting = mean_share(fleet.ranks, "waiting")
    if any("simulators" in actor.values for actor in fleet.actors):
        return _diagnose_simulators(fleet, waiting, unchanged)
    table_full = mean_share(fleet.actors, "table_full")
    sending = mean_share(fleet.actors, "sending")
    if waiting is None:
        return Diagnosis(None, "It is too early to tell what limits the run.", unchanged)
    if table_full is None or sending is None:
        text = "Actors are the limit: none has taken a step yet. If that lasts, read their logs."
        return Diagnosis("actors", text, unchanged)
    blocked = min(1, table_full + sending)
    evidence = (
        f"the learner waits for data {waiting:.0%} of the time, and actors wait {blocked:.0%}"
    )
    learner_busy = 1 - waiting
    actors_busy = 1 - blocked
    take_turns = any("takes_turns" in rank.values for rank in fleet.ranks)  # so both must wait
    if max(learner_busy, actors_busy) < _BUSY_SHARE and not take_turns:
        return _diagnose_transport(fleet, evidence, unchanged, is_table_full=table_full > sending)
    ratio = min(_MAX_ACTOR_GROWTH, actors_busy / max(learner_busy, 1e-6))
    wanted = max(1, math.ceil(round(count * ratio, 1)))
    if learner_busy >= actors_busy:
        advice = _advice_for_learner(fleet)
        return Diagnosis("learner", f"The learner is the limit: {evidence}. {advice}", wanted)
    advice = _advice_for_actors(fleet, max(wanted, count + 1))
    return Diagnosis("actors", f"Actors are the limit: {evidence}. {advice}", wanted)


def _diagnose_simulators(fleet: Fleet, waiting: float | None, count: int) -> Diagnosis:
    """Returns what limits a run whose actors answer outside simulators, and so never wait."""
    live = (actor for actor in fleet.actors if not actor.is_silent)
    if not (simulators := sum(actor.values.get("simulators", 0) for actor in live)):
        return Diagnosis("actors", "No simulator is connected.", count)
    if waiting is None:
        return Diagnosis(None, "It is too early to tell what limits the run.", count)
    evidence = f"the learner waits for data {waiting:.0%} of the time"
    if 1 - waiting >= _BUSY_SHARE:
        text = f"The learner is the limit: {evidence}. {_advice_for_learner(fleet)}"
        return Diagnosis("learner", text, count)
    busy = 1 - (mean_share(fleet.actors, "environment") or 0)
    if busy >= _BUSY_SHARE and simulators >= _SIMULATORS_TO_FILL_AN_ACTOR * count:
        text = f"Actors are the limit: {evidence}, and they are {busy:.0%} busy answering."
        return Diagnosis("actors", f"{text} Run {count + 1} actors.", count + 1)
    text = f"Simulators are the limit: {evidence}. Connect more than {simulators:,.0f}."
    return Diagnosis("actors", text, count)


def _diagnose_transport(fleet: Fleet, evidence: str, count: int, is_table_full: bool) -> Diagnosis:
    busy = max(view.busy_share for view in fleet.shards.values() if view)
    if busy >= _BUSY_SHARD_SHARE:
        advice = "Add shards, give them a whole core each, or raise actor.unroll."
        text = f"Replay is the limit: {evidence}, while a shard is {busy:.0%} busy. {advice}"
        return Diagnosis("replay", text, count)
    advice = "Move the parts closer, use a faster link, or shrink the observations."
    if is_table_full:  # trajectories in transit, to or from the table, are filling it
        advice += " If the links are fast, it is decoding: raise learner.prefetch, or add ranks."
    text = f"The network is the limit: {evidence}, while replay is only {busy:.0%} busy. {advice}"
    return Diagnosis("network", text, count)


def _advice_for_learner(fleet: Fleet) -> str:
    if machine := most_contended(fleet.ranks, fleet):
        return machine.describe()
    if (sync_share := mean_share(fleet.ranks, "ranks") or 0) > 0.3:
        return (
            f"Ranks spend {sync_share:.0%} of it on each other: look for a slow rank or link, or "
            "raise algorithm.minibatch_steps."
        )
    used = [r.values["gpu_utilization"] for r in fleet.ranks if "gpu_utilization" in r.values]
    if used and (mean := statistics.fmean(used)) < 0.5:
        return f"Its GPUs are only {mean:.0%} busy: raise algorithm.minibatch_steps."
    is_full = not used and any(machine.is_full for machine in _machines_of(fleet.ranks, fleet))
    more = "use more cores or a GPU" if is_full else "add ranks"
    return f"To go faster, {more}, lower algorithm.epochs or shrink the network."


def _advice_for_actors(fleet: Fleet, wanted: int) -> str:
    if machine := most_contended(fleet.actors, fleet):
        return machine.describe()
    stepping = mean_share(fleet.actors, "environment") or 0
    inference = mean_share(fleet.actors, "inference") or 0
    if mean_share(fleet.actors, "inference") == 0:  # only dataset feeders never run a network
        return f"Reading the dataset takes {stepping:.0%} of their time: run {wanted} feeders."
    if stepping < inference and any("central_inference" in a.values for a in fleet.actors):
        return (
            f"They wait {inference:.0%} of their time for central inference, so more of them may "
            "not help: give it a GPU or a second replica, or raise actor.envs."
        )
    if stepping >= inference:
        remedy = f"Environments take {stepping:.0%} of their time: speed them up"
    else:
        remedy = f"Inference takes {inference:.0%} of their time: raise actor.envs or use a GPU"
    return f"{remedy}, or run {wanted} actors."


def mean_share(members: list[Member], activity: str) -> float | None:
    """Returns the mean share of time spent in `activity`, or None if no live member reports it."""
    key = f"time/{activity}"
    shares = [m.values[key] for m in members if not m.is_silent and key in m.values]
    return statistics.fmean(min(1, max(0, share)) for share in shares) if shares else None


class MachineLoad(NamedTuple):
    """How a machine's CPU is used. All amounts are in cores."""

    member: str
    """The name of the rank or actor that reported this load."""
    cores: float
    idle: float
    taken: float
    """The cores that programs outside the run are using."""

    @property
    def is_full(self) -> bool:
        return self.idle < min(_MIN_IDLE_CORES, self.cores / 4)

    @property
    def is_contended(self) -> bool:
        threshold = max(_MIN_TAKEN_CORES, _MIN_TAKEN_SHARE * self.cores)
        return self.is_full and self.taken >= threshold

    def describe(self) -> str:
        return (
            f"The run's cores are taken: other programs use {self.taken:.1f} of the "
            f"{self.cores:g} that {self.member} has. Stop them, or give the run cores of its own."
        )


def most_contended(members: list[Member], fleet: Fleet) -> MachineLoad | None:
    """Returns the full machine that loses the largest share to other programs, if there is one."""
    contended = [machine for machine in _machines_of(members, fleet) if machine.is_contended]
    return max(contended, key=lambda machine: machine.taken / machine.cores, default=None)


def _machines_of(members: list[Member], fleet: Fleet) -> list[MachineLoad]:
    """Returns the load on the machine of each of `members`.

    The shards' CPU use counts as the run's own on every machine, wherever the shards really are.
    """
    used_by_run: defaultdict[float, float] = defaultdict(float)
    for member in _with_cpu_load(fleet.ranks + fleet.actors):
        used_by_run[member.values["machine"]] += member.values["cpu/own"]
    shards = sum(view.busy_share for view in fleet.shards.values() if view)
    return [
        MachineLoad(
            member=member.name,
            cores=member.values["cpu/cores"],
            idle=member.values["cpu/cores"] - member.values["cpu/busy"],
            taken=member.values["cpu/busy"] - used_by_run[member.values["machine"]] - shards,
        )
        for member in _with_cpu_load(members)
    ]


def _with_cpu_load(members: list[Member]) -> list[Member]:
    keys = {"machine", "cpu/cores", "cpu/own", "cpu/busy"}
    live = (member for member in members if not member.is_silent and keys <= member.values.keys())
    return [member for member in live if member.values["cpu/cores"] > 0]
