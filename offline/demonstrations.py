"""Has the settings of demonstrations, and cuts their episodes into trajectories as actors do."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import ByteSize, Field, model_validator

from ..agents.config import Extra
from ..agents.fields import LARGEST_SCALE_DISCOUNT, burn_in_name, final_name, trajectory_fields
from ..agents.later_goals import LaterGoals
from ..agents.spec import RunSpec
from ..core.codec import Array
from ..core.errors import ConfigError
from ..core.settings import Size
from ..core.spaces import Spaces
from ..envs.rows import Arrays
from .config import DataConfig
from .dataset import open_dataset
from .episodes import DamagedEpisodeError, Dataset, Episode


class DemonstrationsConfig(DataConfig):
    """An off-policy agent trains on demonstrations beside its own experience."""

    path: str = ""
    """The path is a CSV or Parquet file, a folder of those, or a Minari dataset's folder or id.

    From Python, it may be a DataFrame. With `overrides`, it may be left out.
    """
    share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Demonstrations fill this share of each batch."""
    overrides: bool = False
    """If this is true, a trajectory in which an outside simulator overrode an action joins them."""
    max_bytes: Size = ByteSize(256_000_000)
    """Their table holds this much on each shard. Once it is full, no more overrides join."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not (self.path or self.overrides):
            raise ValueError("set path, or overrides")
        return self


def open_demonstrations(config: DemonstrationsConfig, spaces: Spaces) -> Dataset:
    """Returns the dataset, and raises ConfigError unless a run with these spaces can use it."""
    dataset = open_dataset(config, "demonstrations")
    dataset.check(spaces)
    if not dataset.has_rewards:
        raise ConfigError(
            "A critic learns from the demonstrations' rewards. Name their column in "
            "demonstrations.reward."
        )
    return dataset


def read_episodes(dataset: Dataset, spaces: Spaces, max_lost: float) -> Iterator[Episode]:
    """Yields the episodes that can be used. Raises once too many steps have been damaged."""
    lost = 0
    for number in range(dataset.episodes):
        try:
            episode = dataset.read(number, spaces).with_known_end()
        except DamagedEpisodeError as error:
            if (lost := lost + error.steps) > max_lost * dataset.steps:
                raise ConfigError(
                    f"More than {max_lost:.0%} of the demonstrations' steps are damaged. In "
                    f"episode {number}: {error} Mend them, or raise demonstrations.max_lost."
                ) from None
            continue
        if len(episode.rewards):
            yield episode


class _Segment(NamedTuple):
    """A segment is the steps from `start` to before `end` of an episode."""

    episode: Episode
    discounted_returns: Array
    start: int
    end: int


def to_trajectories(
    episodes: Iterable[Episode], spec: RunSpec, extras: Mapping[str, Extra]
) -> Iterator[Arrays]:
    """Yields trajectories that run on from one episode into the next, and so need no padding.

    What only an acting policy could give, such as `log_prob` and the recurrent state, is 0.
    """
    trajectories = (_join(segments, spec, extras) for segments in _segments_of(episodes, spec))
    if not spec.hindsight:
        yield from trajectories
        return
    later_goals = LaterGoals[Arrays](spec.hindsight.horizon, seed=0)
    for fields in trajectories:
        yield from later_goals.add(0, fields, fields)
    yield from later_goals.release_all()


def _segments_of(episodes: Iterable[Episode], spec: RunSpec) -> Iterator[list[_Segment]]:
    """Yields each trajectory's segments. The first episode comes again to fill the last one."""
    gamma = min(spec.gamma, LARGEST_SCALE_DISCOUNT)
    episodes = iter(episodes)
    if (first := next(episodes, None)) is None:
        return
    once = ((episode, False) for episode in itertools.chain([first], episodes))
    segments: list[_Segment] = []
    room = spec.actor.unroll
    for episode, is_filler in itertools.chain(once, itertools.repeat((first, True))):
        sums = itertools.accumulate(episode.rewards.tolist(), lambda total, r: gamma * total + r)
        returns = np.fromiter(sums, np.float32)
        start = 0
        while start < len(returns):
            if is_filler and not segments:
                return
            end = min(len(returns), start + room)
            segments.append(_Segment(episode, returns, start, end))
            room -= end - start
            start = end
            if not room:
                yield segments
                segments, room = [], spec.actor.unroll


def _join(segments: list[_Segment], spec: RunSpec, extras: Mapping[str, Extra]) -> Arrays:
    fields = {
        name: np.zeros((field.rows or 0, *field.shape), field.dtype)
        for name, field in trajectory_fields(spec, extras).items()
    }
    time = 0
    for episode, returns, start, end in segments:
        by_step = episode.actions | {
            "reward": episode.rewards,
            "discounted_return": returns,
            "terminated": episode.terminated,
            "truncated": episode.truncated,
        }
        for name, values in by_step.items():
            fields[name][time : time + end - start] = values[start:end]
        for name, frames in episode.observations.items():
            earlier = len(fields[name]) - spec.actor.unroll - 1
            # The frame after a segment is overwritten by the first of the next, if there is one.
            fields[name][earlier + time :][: end + 1 - start] = frames[start : end + 1]
            if end == len(returns):
                fields[final_name(name)] = np.concatenate((fields[final_name(name)], frames[-1:]))
        time += end - start
    _add_earlier_frames(fields, segments[0], spec)
    return fields


def _add_earlier_frames(fields: Arrays, first: _Segment, spec: RunSpec) -> None:
    """Adds the frame stack and the burn-in. An episode's first frame stands in for older ones."""
    burn_in = min(spec.actor.burn_in, first.start)
    for name, frames in first.episode.observations.items():
        stacked = len(fields[name]) - spec.actor.unroll - 1
        before = frames[np.arange(first.start - burn_in - stacked, first.start).clip(0)]
        fields[name][:stacked] = before[burn_in:]
        if burn_in and burn_in_name(name) in fields:
            fields[burn_in_name(name)][: len(before)] = before
            fields[burn_in_name("steps")][0] = burn_in
