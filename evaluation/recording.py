"""`headrace record`: writes the episodes of a checkpoint's policy as a Minari dataset."""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..agents.local_inference import LocalInference
from ..agents.runner import PolicyRunner
from ..core.credentials import check_revealed
from ..core.errors import ConfigError
from ..core.stopping import Stop, Stopped
from ..envs.vector import Arrays, Step, row_of
from ..offline.dataset import Episode
from ..offline.writing import DatasetWriter
from ..runs.checkpoints import Checkpoint, find_checkpoint
from .episodes import Move, open_env, play, prepare_policy
from .request import MOST_ENVS

_MOST_IMAGE_ENVS = 8  # each holds its episode in memory until it ends


@dataclass(frozen=True)
class Recording:
    folder: Path
    out: Path
    checkpoint: str
    episodes: int
    max_steps: int
    greedy: bool
    seed: int


def record(wanted: Recording, stop: Stop) -> dict[str, Any]:
    """Writes the dataset.

    After a request to stop, it keeps the episodes that have ended, if there are any.
    """
    checkpoint = find_checkpoint(wanted.folder, wanted.checkpoint)
    spec = checkpoint.state.spec
    if spec.spaces.policies:
        raise ConfigError("A Minari dataset holds one agent's episodes, and this run is of a game.")
    check_revealed({"env": spec.env.model_dump()})
    returns = list[float]()
    steps = 0
    with (
        contextlib.closing(DatasetWriter(wanted.out.absolute(), spec.spaces, spec.env)) as writer,
        contextlib.ExitStack() as stack,
    ):
        try:
            for episode in _episodes(checkpoint, wanted, stop, stack):
                writer.add(episode)
                returns.append(float(episode.rewards.sum(dtype=np.float64)))
                steps += len(episode.rewards)
        except Stopped:
            if not returns:
                raise
        writer.finish()
    return {
        "episodes": len(returns),
        "steps": steps,
        "mean_return": statistics.fmean(returns),
        "path": str(wanted.out),
    }


def _episodes(
    checkpoint: Checkpoint, wanted: Recording, stop: Stop, stack: contextlib.ExitStack
) -> Iterator[Episode]:
    """The environments go on `stack`, so that they close even if the caller stops reading."""
    spec = checkpoint.state.spec
    policy = prepare_policy(checkpoint, spec.env)
    most = _MOST_IMAGE_ENVS if spec.spaces.images else MOST_ENVS
    for done in range(0, wanted.episodes, most):
        count = min(most, wanted.episodes - done)
        env = stack.enter_context(open_env(spec.env, spec, count, wanted.seed, done))
        first = env.reset()
        runner = PolicyRunner(LocalInference(policy, wanted.seed + done), spec, count)
        drafts = {index: _Draft(row_of(first, index)) for index in range(count)}
        for move in play(env, first, runner, wanted.greedy, wanted.max_steps, stop):
            for index in list(drafts):
                drafts[index].add(move, index)
                if move.last[index]:
                    yield drafts.pop(index).finish(_has_terminated(move.step, index))
        stack.close()


def _has_terminated(step: Step, index: int) -> bool:
    return bool(step.terminated[index] and step.is_over[index])


class _Draft:
    def __init__(self, first: Arrays) -> None:
        self._observations = [first]
        self._actions = list[Arrays]()
        self._rewards = list[float]()

    def add(self, move: Move, index: int) -> None:
        step = move.step
        if _has_terminated(step, index):  # a `VectorEnv` never shows the observation that follows
            seen = self._observations[-1]
        elif step.truncated[index]:
            seen = step.final_observations[index]
        else:
            seen = row_of(step.observations, index)
        self._observations.append(seen)
        self._actions.append(row_of(move.actions, index))
        self._rewards.append(step.points[index])

    def finish(self, terminated: bool) -> Episode:
        observations, actions = (
            {name: np.stack([row[name] for row in rows]) for name in rows[0]}
            for rows in (self._observations, self._actions)
        )
        rewards = np.array(self._rewards, np.float32)
        last = np.arange(len(rewards)) == len(rewards) - 1
        return Episode(observations, actions, rewards, last & terminated, last & (not terminated))
