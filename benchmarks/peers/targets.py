"""Headrace's targets, each a ratio of its median to the best median of some rivals."""

from dataclasses import dataclass

from results import figures
from systems import SYSTEMS

_PEERS = tuple(name for name, system in SYSTEMS.items() if system.is_peer)
_SPEED, _FIRST_UPDATE = "steps_per_second", "first_update_seconds"


@dataclass(frozen=True)
class Target:
    title: str
    work: str
    key: str
    rivals: tuple[str, ...]
    ratio: float
    ours: str = "headrace"
    rivals_work: str | None = None
    """The rivals' figures come from this work, if it is another."""

    @property
    def more_is_better(self):
        return self.key == _SPEED

    def judge(self, rows):
        """The best rival, the ratio as text, and the verdict. None if a side was not measured."""
        found = figures(rows, self.work, self.key)
        others = figures(rows, self.rivals_work or self.work, self.key)
        rivals = [name for name in self.rivals if name in others]
        if self.ours not in found or not rivals:
            return None
        best = (max if self.more_is_better else min)(rivals, key=lambda name: others[name].median)
        ours, theirs = found[self.ours], others[best]
        ratio = ours.median / theirs.median
        if ours.is_lower_bound and theirs.is_lower_bound:
            return best, "unknown", "undecided"
        met = ratio >= self.ratio if self.more_is_better else ratio <= self.ratio
        if ours.is_lower_bound:
            return best, f"> {ratio:.2f}", "undecided" if met else "missed"
        if theirs.is_lower_bound:
            return best, f"< {ratio:.2f}", "met" if met else "undecided"
        return best, f"{ratio:.2f}", "met" if met else "missed"


TARGETS = (
    Target("Pendulums, speed", "swing", _SPEED, ("sbx",), 1.25),
    Target(
        "Pendulums, speed at ten times the copies",
        "swing-wide",
        _SPEED,
        ("headrace",),
        1,
        rivals_work="swing",
    ),
    Target("SAC, speed", "sac", _SPEED, ("sbx",), 1),
    Target("Nature CNN, speed", "nature", _SPEED, _PEERS, 2),
    Target("Nature CNN, speed in fp32", "nature", _SPEED, _PEERS, 1.5, "headrace-fp32"),
    Target("Nature CNN, speed", "nature", _SPEED, ("bare",), 0.85),
    Target("Nature CNN, speed in fp32", "nature", _SPEED, ("bare-fp32",), 0.85, "headrace-fp32"),
    Target("IMPALA CNN, speed", "impala", _SPEED, _PEERS, 2),
    Target("CartPole, time to the goal", "cartpole", "seconds", ("sb3",), 1 / 3),
    Target("Nature CNN, peak PSS", "nature", "peak_pss_mib", ("sample-factory",), 0.5),
    Target("Nature CNN, first update", "nature", _FIRST_UPDATE, ("sample-factory", "rllib"), 0.5),
    Target("One level, time to the goal", "level", "seconds", _PEERS, 1),
    Target("One level, untuned, time to the goal", "untuned", "seconds", ("sb3",), 0.5),
)
