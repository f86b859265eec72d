"""What is measured, and on which systems."""

from dataclasses import dataclass
from pathlib import Path

_BENCHMARKS = Path(__file__).resolve().parents[1]
_STARPILOT = str(_BENCHMARKS / "starpilot_nature.yaml")
_LEVEL = str(_BENCHMARKS / "starpilot_level_nature.yaml")
_OURS = ("headrace", "headrace-fp32", "bare", "bare-fp32")
_OTHER_MODES = ("sample-factory", "sample-factory-serial", "rllib", "rllib-threaded", "rllib-ppo")


@dataclass(frozen=True)
class Work:
    title: str
    source: str
    """A preset or file of Headrace's. The peers' settings are derived from it."""
    systems: tuple[str, ...]
    on_request: tuple[str, ...] = _OTHER_MODES
    """Further systems that --systems may name."""
    assignments: tuple[str, ...] = ()
    seconds: float | None = None
    """The measured window of a work that measures speed."""
    goal: float | None = None
    """The mean return that ends a work that measures learning."""
    seeds: int | None = None
    cuts_off_peers: bool = False
    own_source: str | None = None
    """What Headrace itself trains, if not `source`."""


# Where the update outweighs acting, a peer runs in the mode that gives its learner every core.
WORKS = {
    "nature": Work(
        "StarPilot, Nature CNN", _STARPILOT, (*_OURS, "sb3", "sample-factory", "rllib"), seconds=15
    ),
    "impala": Work(
        "StarPilot, IMPALA CNN",
        _STARPILOT,
        (*_OURS, "sb3", "sample-factory-serial", "rllib-threaded"),
        # One minibatch an update, so that the window holds several of the slowest system's.
        assignments=("network.type=impala", "actor.envs=16", "algorithm.batch_steps=512"),
        seconds=18,
    ),
    "cartpole": Work("CartPole", "cartpole", ("headrace", "sb3"), on_request=(), goal=475, seeds=5),
    "level": Work(
        "One StarPilot level",
        _LEVEL,
        ("headrace", "sb3", "sample-factory-serial", "rllib-ppo"),
        on_request=("headrace-fp32", "sample-factory"),
        goal=8,
        seeds=3,
        cuts_off_peers=True,
    ),
    "untuned": Work(
        "One StarPilot level, Headrace untuned",
        _LEVEL,
        ("headrace", "sb3"),
        on_request=("headrace-fp32",),
        goal=8,
        seeds=3,
        own_source=str(_BENCHMARKS / "starpilot_level.yaml"),
    ),
}
