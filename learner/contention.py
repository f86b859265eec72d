"""Whether other programs take the cores that a run needs. This module does not import torch."""

from collections import defaultdict
from typing import NamedTuple

from ..client.fleet import Fleet, Member

_SPARE_CORES = 0.5
_LEAST_TAKEN_CORES = 0.4
_LEAST_TAKEN_SHARE = 0.1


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
