"""What is measured, and on which systems."""

from dataclasses import dataclass
from pathlib import Path

_BENCHMARKS = Path(__file__).resolve().parents[1]
_STARPILOT = str(_BENCHMARKS / "starpilot_nature.yaml")
_LEVEL = str(_BENCHMARKS / "starpilot_level_nature.yaml")
_SWING = str(_BENCHMARKS / "swing.yaml")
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
    warm_up: float = 4
    """The window opens this many seconds after the first update."""
    must_learn: bool = False
    """Headrace trains to the work's last step, and its final return is reported too."""
    goal: float | None = None
    """The mean return that ends a work that measures learning."""
    seeds: int | None = None
    cuts_off_peers: bool = False
    own_source: str | None = None
    """What Headrace itself trains, if not `source`."""


# Where the update outweighs acting, a peer runs in the mode that gives its learner every core.
WORKS = {
    "swing": Work(
        "PPO on 1,024 batched pendulums",
        _SWING,
        ("headrace", "sbx", "sb3", "rsl-rl"),
        on_request=("sbx-relu",),
        seconds=10,
        warm_up=1,
        must_learn=True,
    ),
    "swing-wide": Work(
        "PPO on 10,240 batched pendulums",
        _SWING,
        ("headrace",),
        on_request=("sbx", "sb3", "rsl-rl"),
        assignments=("actor.envs=10240", "algorithm.batch_steps=327680", "steps=3e7"),
        seconds=10,
        warm_up=1,
    ),
    "sac": Work(
        "SAC on HalfCheetah",
        str(_BENCHMARKS / "sac_equal.yaml"),
        ("headrace", "sbx", "sb3"),
        on_request=(),
        seconds=10,
        warm_up=2,
    ),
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
    "cartpole": Work(
        "CartPole", "cartpole", ("headrace", "sbx", "sb3"), on_request=(), goal=475, seeds=3
    ),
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
