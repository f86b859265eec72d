"""`headrace eval`: plays whole episodes with a checkpoint's policy."""

import contextlib
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.env_config import EnvConfig
from ..core.errors import ConfigError, HeadraceError
from ..core.machine import usable_cores
from ..core.stopping import Stop
from ..core.validation import validate
from ..envs.procgen_env import held_out
from ..envs.registry import make_env
from ..envs.seeds import derive_seed
from ..envs.vector import VectorEnv
from ..learner.run_folder import CONFIG
from ..policy.player import Player
from ..policy.spec import RunSpec
from ..policy.threads import learner_threads
from .experiment import Experiment
from .sources import Raw, merge, read_source
from .trained import find_checkpoint, load_network
from .video import Video

_MOST_ENVS = 32


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    checkpoint: str
    episodes: int
    max_steps: int
    greedy: bool
    held_out: bool
    seed: int
    video: Path | None
    changes: Raw
    """To the run's `env`."""


class _Episode(NamedTuple):
    total: float
    length: int
    is_cut_short: bool


def evaluate(wanted: Evaluation, stop: Stop) -> dict[str, Any]:
    checkpoint = find_checkpoint(wanted.folder, wanted.checkpoint)
    spec, episodes = checkpoint.state.spec, list[_Episode]()
    config, network = _env_config(wanted, spec), load_network(checkpoint, "cpu")
    torch.set_num_threads(learner_threads(spec, usable_cores(), 1))
    torch.manual_seed(wanted.seed)
    while count := min(_MOST_ENVS, wanted.episodes - len(episodes)):
        path = None if episodes else wanted.video
        seed = derive_seed(wanted.seed, len(episodes))
        with contextlib.ExitStack() as stack:
            env = stack.enter_context(contextlib.closing(make_env(config, count, seed, bool(path))))
            if env.spaces != spec.spaces:
                raise ConfigError(f"{config.id} does not have the spaces that the run trained on.")
            video = stack.enter_context(contextlib.closing(Video(path))) if path else None
            episodes += _play(env, Player(network, spec, count), count, wanted, video, stop)
    returns, lengths, cut_short = zip(*episodes, strict=True)
    return {
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.pstdev(returns),
        "mean_length": statistics.fmean(lengths),
        "episodes": len(returns),
        "cut_short": sum(cut_short),
        "greedy": wanted.greedy,
        "env": config.model_dump(mode="json", include={"id", "args"}),
        "checkpoint": str(checkpoint.path),
        "returns": returns,
    }


def _env_config(wanted: Evaluation, spec: RunSpec) -> EnvConfig:
    if others := wanted.changes.keys() - {"env"}:
        raise ConfigError(f"Here --set changes only the keys under env, not {min(others)!r}.")
    raw = merge({"env": spec.env.model_dump()}, wanted.changes)
    config = validate(EnvConfig, raw["env"], "env")
    if config.frame_stack != spec.env.frame_stack:
        raise ConfigError("env.frame_stack is part of the network, and cannot be changed.")
    if not wanted.held_out:
        return config
    experiment = validate(Experiment, read_source(str(wanted.folder / CONFIG)))
    return held_out([*experiment.stage_envs(), spec.env, config])


def _play(
    env: VectorEnv, player: Player, count: int, wanted: Evaluation, video: Video | None, stop: Stop
) -> list[_Episode]:
    """One episode in each: taking whichever episodes end first would favour short ones."""
    totals, playing, episodes = np.zeros(count), np.ones(count, np.bool_), []
    player.observe(env.reset(), playing)
    for length in range(1, wanted.max_steps + 1):
        stop.check()
        if video and playing[0]:
            video.add(env.render())
        step = env.step(player.act(wanted.greedy)[0])
        totals[playing] += step.rewards[playing]
        if playing[list(step.failed)].any() or not np.isfinite(totals).all():
            raise HeadraceError("An environment failed or gave a non-finite reward: no result.")
        ended = step.terminated | step.truncated
        episodes += [_Episode(total, length, False) for total in totals[playing & ended].tolist()]
        if not (playing := playing & ~ended).any():
            break
        player.observe(step.observations, ended)
    return episodes + [_Episode(total, length, True) for total in totals[playing].tolist()]
