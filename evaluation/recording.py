"""`headrace record`: writes the episodes of a checkpoint's policy as a Minari dataset."""

import contextlib
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.credentials import check_revealed
from ..core.errors import ConfigError
from ..core.spaces import Spaces
from ..core.stopping import Stop, Stopped
from ..envs.rows import Arrays
from ..offline.episodes import Episode
from ..offline.writing import DatasetWriter
from ..runs.checkpoints import find_checkpoint
from .playing import MAX_COPIES, Contestant, EpisodePlayer

_MAX_COPIES_WITH_IMAGES = 8  # each holds its episode in memory until it ends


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
    folder = wanted.out.absolute()
    player = EpisodePlayer(
        Contestant(checkpoint),
        spec.env,
        spec.spaces,
        wanted.seed,
        wanted.greedy,
        wanted.max_steps,
        stop,
        max_copies=_MAX_COPIES_WITH_IMAGES if spec.spaces.images else MAX_COPIES,
        records=True,
    )
    returns = list[float]()
    steps = 0
    with (
        contextlib.closing(DatasetWriter(folder, spec.spaces, spec.env)) as writer,
        contextlib.closing(player.play(wanted.episodes)) as episodes,
    ):
        try:
            for episode, _, fields in episodes:
                writer.add(_as_episode(fields, spec.spaces))
                returns.append(episode.total)
                steps += episode.length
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


def _as_episode(fields: Arrays, spaces: Spaces) -> Episode:
    observations = {name: fields[name] for name in spaces.observations}
    actions = {name: fields[name] for name in spaces.actions}
    return Episode(
        observations, actions, fields["reward"], fields["terminated"], fields["truncated"]
    )
