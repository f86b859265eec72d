"""`headrace eval`: plays whole episodes with a checkpoint's policy."""

import contextlib
import dataclasses
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..agents.agent import Policy
from ..agents.local_inference import LocalInference
from ..agents.runner import PolicyRunner
from ..agents.spec import RunSpec, learner_threads
from ..core.credentials import check_revealed, mask
from ..core.errors import ConfigError, HeadraceError
from ..core.machine import usable_cores
from ..core.settings import merge, validate
from ..core.spaces import EnvConfig
from ..core.stopping import Stop
from ..envs.names import derive_seed
from ..envs.procgen import held_out
from ..envs.registry import find_spaces, make_env
from ..envs.vector import Array, Arrays, Step, VectorEnv
from ..experiment.config import read_loosely
from ..experiment.sources import read_source
from ..runs.checkpoints import Checkpoint, find_checkpoint
from ..runs.folder import CONFIG
from ..runs.progress import EpisodeMeans
from .games import play_games
from .policy import restore_policy
from .request import MOST_ENVS, Evaluation, Played
from .video import Video, filming


class Move(NamedTuple):
    actions: Arrays
    step: Step
    playing: Array
    """The environments whose first episode this step belongs to."""
    last: Array
    """Those of them for which it is the last."""


def evaluate(wanted: Evaluation, stop: Stop) -> dict[str, Any]:
    checkpoint = find_checkpoint(wanted.folder, wanted.checkpoint)
    spec = checkpoint.state.spec
    config = _env_config(wanted, spec)
    video = wanted.video and wanted.video.absolute()  # an environment may change folder
    wanted = dataclasses.replace(wanted, video=video)
    more: dict[str, Any] = {}
    if spec.spaces.policies:
        episodes, more = play_games(wanted, checkpoint, config, stop)
    elif wanted.against or wanted.opening:
        raise ConfigError(f"--against and --opening are for games, and {config.id} has one agent.")
    else:
        episodes = _play_alone(wanted, checkpoint, config, stop)
    returns, lengths, cut_short, infos = zip(*episodes, strict=True)
    (info := EpisodeMeans(window=None)).add(infos)
    return {
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.pstdev(returns),
        "mean_length": statistics.fmean(lengths),
        "episodes": len(returns),
        "cut_short": sum(cut_short),
        "greedy": wanted.greedy,
        "env": mask(config.model_dump(mode="json", include={"id", "args"})),
        "checkpoint": str(checkpoint.path),
        "updates": checkpoint.state.counters.updates,
        "stage": checkpoint.state.counters.stage,
        "info": info.means(),
        **more,
        "returns": returns,
    }


def _play_alone(
    wanted: Evaluation, checkpoint: Checkpoint, config: EnvConfig, stop: Stop
) -> list[Played]:
    spec = checkpoint.state.spec
    episodes = list[Played]()
    policy = prepare_policy(checkpoint, config)
    if wanted.threads:
        torch.set_num_threads(wanted.threads)
    while count := min(MOST_ENVS, wanted.episodes - len(episodes)):
        path = None if episodes else wanted.video
        with contextlib.ExitStack() as stack:
            env = stack.enter_context(
                open_env(config, spec, count, wanted.seed, len(episodes), bool(path))
            )
            video = stack.enter_context(filming(path)) if path else None
            runner = PolicyRunner(LocalInference(policy, wanted.seed + len(episodes)), spec, count)
            episodes += _score(env, runner, count, wanted, video, stop)
    return episodes


def _env_config(wanted: Evaluation, spec: RunSpec) -> EnvConfig:
    if others := wanted.changes.keys() - {"env"}:
        raise ConfigError(f"Here --set changes only the keys under env, not {min(others)!r}.")
    raw = merge({"env": spec.env.model_dump()}, wanted.changes)
    check_revealed(raw)
    config = validate(EnvConfig, raw["env"], "env")
    if config.frame_stack != spec.env.frame_stack:
        raise ConfigError("env.frame_stack is part of the network, and cannot be changed.")
    if not wanted.held_out:
        return config
    trained = read_loosely(read_source(str(wanted.folder / CONFIG)))
    return held_out([*trained.stage_envs(), spec.env, config])


def _score(
    env: VectorEnv,
    runner: PolicyRunner,
    count: int,
    wanted: Evaluation,
    video: Video | None,
    stop: Stop,
) -> list[Played]:
    totals = np.zeros(count)
    episodes = []
    first = env.reset()
    if video:
        video.add(env.render())
    moves = play(env, first, runner, wanted.greedy, wanted.max_steps, stop)
    for length, (_, step, playing, last) in enumerate(moves, 1):
        totals[playing] += step.points[playing]
        for index in np.flatnonzero(last):
            info = step.infos.get(int(index), {})
            episodes.append(Played(float(totals[index]), length, not step.is_over[index], info))
        if video and playing[0] and not last[0]:
            video.add(env.render())
    return episodes


def prepare_policy(checkpoint: Checkpoint, config: EnvConfig) -> Policy:
    if config.wrappers:
        find_spaces(config)  # which warns of those that have state
    policy = restore_policy(checkpoint, "cpu")
    torch.set_num_threads(learner_threads(checkpoint.state.spec, usable_cores(), 1))
    return policy


@contextlib.contextmanager
def open_env(
    config: EnvConfig, spec: RunSpec, count: int, seed: int, played: int, rendering: bool = False
) -> Iterator[VectorEnv]:
    with contextlib.closing(make_env(config, count, derive_seed(seed, played), rendering)) as env:
        if found := env.spaces.difference(spec.spaces, "here", "in the run"):
            raise ConfigError(
                f"{config.id} does not have the spaces that the run trained on: {found}."
            )
        yield env


def play(
    env: VectorEnv, first: Arrays, runner: PolicyRunner, greedy: bool, max_steps: int, stop: Stop
) -> Iterator[Move]:
    """Plays one episode in each environment.

    Taking whichever episodes end first would favour short ones.
    """
    playing = np.ones(len(next(iter(first.values()))), np.bool_)
    runner.observe(first, playing)
    for length in range(1, max_steps + 1):
        stop.check()
        step = env.step(actions := runner.act(greedy)[0])
        if playing[list(step.failed)].any() or not np.isfinite(step.rewards[playing]).all():
            raise HeadraceError("An environment failed or gave a non-finite reward: no result.")
        ended = step.is_over
        yield Move(actions, step, playing, playing & (ended | (length == max_steps)))
        if not (playing := playing & ~ended).any():
            break
        runner.observe(step.observations, step.terminated | step.truncated)
