"""Writes episodes as a Minari dataset, in the environment's own spaces and without loss."""

import collections
import dataclasses
import io
import os
import re
import shutil
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from ..core.codec import Array
from ..core.credentials import mask
from ..core.errors import ConfigError
from ..core.files import PARTIAL, flush_to_disk
from ..core.spaces import EnvConfig, Layout, Spaces, mask_name
from ..core.stopping import saving
from ..envs.conversion import MASK_KEY, Conversion
from ..envs.layout import ActionRange, holds_integers, is_channels_first, leaves, maskable_heads
from ..envs.rows import Arrays
from .episodes import Episode
from .minari_dataset import ENV_KEY, MASK_SOURCE_KEY, require_minari

_MINARI_VERSION = "0.5.3"  # the last Minari for NumPy 1, which refuses the datasets of later ones
_MAX_PNG_CHANNELS = 4


class DatasetWriter:
    """The writer creates `folder` only in `finish`. `close` removes an unfinished dataset."""

    def __init__(self, folder: Path, spaces: Spaces, env: EnvConfig) -> None:
        require_minari()
        from minari.dataset.minari_storage import MinariStorage

        if os.path.lexists(folder):
            raise ConfigError(f"{folder} already exists. Remove it, or choose another --out.")
        assert spaces.observation_layout
        assert spaces.action_layout
        self._folder = folder
        self._layout = _as_recorded(spaces.observation_layout, "observation", spaces)
        self._conversion = Conversion(spaces)
        heads = maskable_heads(spaces.action_layout)
        self._masks = [mask_name(head) for head in heads]
        self._observation_space, self._action_space = map(
            _space, (self._layout, spaces.action_layout)
        )
        if spaces.mask_source == "observation":
            self._observation_space[MASK_KEY] = MultiBinary(sum(h.size for h in heads.values()))

        # Minari joins a relative path to itself.
        self._partial = folder.resolve().with_name(f"{folder.name}.{os.getpid()}{PARTIAL}")
        self._partial.mkdir(parents=True)
        try:
            data = self._partial / "data"
            new = MinariStorage.new(
                data, self._observation_space, self._action_space, _env_spec(env)
            )
            new.update_metadata(
                {
                    "dataset_id": _dataset_id(folder),
                    "minari_version": _MINARI_VERSION,
                    ENV_KEY: mask(env.model_dump(mode="json")),
                    MASK_SOURCE_KEY: spaces.mask_source,
                }
            )
        except BaseException:
            self.close()
            raise
        # Given the spaces, Minari would turn images into JPEG.
        self._storage = type(new)(data, None, None)

    def add(self, episode: Episode) -> None:
        from minari.data_collector import EpisodeBuffer

        observations = _env_observations(episode.observations, self._layout, "observation")
        infos = None
        if source := self._conversion.spaces.mask_source:
            masks = np.concatenate([episode.observations[name] for name in self._masks], axis=1)
            if source == "observation":
                observations[MASK_KEY] = masks.astype(np.int8)
            else:
                infos = {MASK_KEY: masks.astype(np.int8)}
        buffer = EpisodeBuffer(
            observations=_encode_for_minari(observations, self._observation_space),
            actions=_encode_for_minari(
                self._conversion.batched_actions(episode.actions), self._action_space
            ),
            rewards=episode.rewards,
            terminations=episode.terminated,
            truncations=episode.truncated,
            infos=infos,
        )
        self._storage.update_episodes([buffer])

    def finish(self) -> None:
        with saving(f"the dataset {self._folder}"):
            flush_to_disk(self._partial, *self._partial.rglob("*"))
            self._partial.rename(self._folder)

    def close(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)


def _dataset_id(folder: Path) -> str:
    name = re.sub(r"[^\w-]", "_", folder.name)
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"


def _env_spec(env: EnvConfig) -> EnvSpec | None:
    """Returns the spec for Minari's `recover_environment`, if Gymnasium alone can build it."""
    known = gymnasium.registry.get(env.id)
    if not known or env.wrappers or not isinstance(known.entry_point, str):
        return None
    args: dict[str, Any] = known.kwargs | mask(env.args)
    limit = args.pop("max_episode_steps", known.max_episode_steps)
    return dataclasses.replace(known, kwargs=args, max_episode_steps=limit)


def _space(layout: Layout) -> Any:
    dtype: Any = layout.dtype
    match layout.type:
        case "Dict":
            keys = [str(child.key) for child in layout.children]
            for key in keys:
                if "/" in key or key in ("", "."):
                    raise ConfigError(
                        f"A Minari dataset cannot hold the key {key!r}. "
                        "Rename it with a wrapper in env.wrappers."
                    )
            return Dict(list(zip(keys, map(_space, layout.children), strict=True)))
        case "Tuple":
            return Tuple(map(_space, layout.children))
        case "Discrete":
            return Discrete(layout.sizes[0], start=layout.starts[0])
        case "MultiDiscrete":
            sizes, starts = (np.reshape(x, layout.shape) for x in (layout.sizes, layout.starts))
            return MultiDiscrete(sizes, dtype, start=starts)
        case "MultiBinary":
            return MultiBinary(layout.shape[0] if len(layout.shape) == 1 else layout.shape)
        case "Box":
            low, high = (np.full(layout.shape, x, dtype) for x in _bounds(layout))
            return Box(low, high, layout.shape, dtype)


def _as_recorded(layout: Layout, name: str, spaces: Spaces) -> Layout:
    """Returns the layout without the text that a run ignores, and with each grid's span."""
    if not layout.children:
        part = spaces.observations[name]
        return layout.model_copy(update={"span": part.span if part.kind == "grid" else None})
    kept = [child for child in layout.children if any(leaves(child, name))]
    children = tuple(_as_recorded(child, f"{name}.{child.key}", spaces) for child in kept)
    return layout.model_copy(update={"children": children})


def _bounds(box: Layout) -> tuple[Any, Any]:
    """Returns a Box's bounds. A run keeps those of actions and grids, so others get the widest."""
    if box.low:
        low, high = np.reshape(ActionRange.of(box)[2:], (2, *box.shape))
        widest = np.iinfo(np.int32).max if holds_integers(box) else np.inf
        return low.clip(min=-widest), high.clip(max=widest)
    if box.span:
        return box.span
    match np.dtype(box.dtype).kind:
        case "f":
            return -np.inf, np.inf
        case "b":
            return 0, 1
        case _:
            return np.iinfo(box.dtype).min, np.iinfo(box.dtype).max


def _env_observations(arrays: Arrays, layout: Layout, name: str) -> Any:
    """Returns the environment's own values, as the inverse of `Conversion.batched_observations`."""
    if layout.children:
        return {c.key: _env_observations(arrays, c, f"{name}.{c.key}") for c in layout.children}
    values = arrays[name]
    if values.ndim == 4 and is_channels_first(layout.shape, "grid" if layout.span else "image"):
        values = values.transpose(0, 3, 1, 2)
    if layout.span:
        values = values.astype(np.int64) + int(layout.span[0])
    if layout.starts:
        values = values + np.array(layout.starts)
    return values.astype(layout.dtype, copy=False).reshape(len(values), *layout.shape)


def _encode_for_minari(values: Any, space: Any) -> Any:
    from minari.dataset.minari_storage import is_image_space

    if isinstance(space, Dict):
        return {
            str(key): _encode_for_minari(inner, space[str(key)]) for key, inner in values.items()
        }
    if isinstance(space, Tuple):
        return tuple(_encode_for_minari(values[index], inner) for index, inner in enumerate(space))
    if is_image_space(space):
        files = [_as_png(frame) for frame in values]
        longest = max(map(len, files))  # a PNG's reader stops before the padding
        values = np.stack([np.frombuffer(file.ljust(longest, b"\0"), np.uint8) for file in files])
    # Minari 0.5.3 takes any array or list of bytes for images, whatever their space.
    return collections.deque(values) if values.dtype == np.uint8 else values


def _as_png(frame: Array) -> bytes:
    """Encodes a frame as PNG.

    Minari expects JPEG, but decodes with Pillow, which detects the format from the content.
    """
    from PIL import Image

    if frame.ndim == 3 and not 1 < frame.shape[2] <= _MAX_PNG_CHANNELS:
        frame = frame.reshape(len(frame), -1)
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG", compress_level=1)
    return file.getvalue()
