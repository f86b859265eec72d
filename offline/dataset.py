"""Reads a Minari dataset's episodes, and cuts them into trajectories."""

import contextlib
import functools
import json
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..agents.fields import Piece, final_name, trajectory_fields
from ..agents.spec import RunSpec
from ..core.codec import Array
from ..core.errors import ConfigError, CorruptError, HeadraceError
from ..core.imports import install_command, require
from ..core.spaces import EnvConfig, Layout, MaskSource, Spaces, mask_name
from ..core.stopping import Stopped
from ..envs.conversion import MASK_KEY, Conversion
from ..envs.layout import grids_of, heads_of, leaves
from ..envs.names import user_modules
from ..envs.rows import Arrays

log = logging.getLogger(__name__)

_ROUNDING = 1e-5  # of a continuous action at a bound, as a share of its range

ENV_KEY, MASK_SOURCE_KEY = "headrace_env", "headrace_mask_source"
"""What a recording adds to Minari's metadata."""

_PROBED_EPISODES = 8


class Episode(NamedTuple):
    observations: Arrays
    """With the masks. One row more than there are steps."""
    actions: Arrays
    rewards: Array
    terminated: Array
    truncated: Array
    """The last step is one or the other, and no other step is either."""


def to_episode(raw: dict[str, Any], conversion: Conversion) -> Episode:
    spaces = conversion.spaces
    steps = len(raw["rewards"])
    assert spaces.observation_layout
    assert spaces.action_layout
    if not steps:
        raise CorruptError("It has no steps.")
    rewards = _finite("rewards", _shaped("rewards", raw["rewards"], (steps,)).astype(np.float32))
    terminated, truncated = (
        _bits(key, _shaped(key, raw[key], (steps,))) for key in ("terminations", "truncations")
    )
    if (early := (terminated | truncated)[:-1]).any():
        raise CorruptError(f"It ends at step {early.argmax()}, but has {steps} steps.")
    truncated[-1] = not terminated[-1]

    masks = None
    if spaces.mask_source:
        place = "observations" if spaces.mask_source == "observation" else "infos"
        if (masks := (raw[place] or {}).get(MASK_KEY)) is None:
            raise CorruptError(f"Its {place} have no {MASK_KEY!r}.")
        _check_mask_count(masks, steps + 1)
    batch = _checked(raw["observations"], spaces.observation_layout, "observation", steps + 1)
    observations = {
        name: np.ascontiguousarray(_finite(name, values))
        for name, values in conversion.batched_observations(batch, masks).items()
    }
    batch = _checked(raw["actions"], spaces.action_layout, "action", steps)
    actions = dict(_heads(batch, spaces.action_layout, "action"))
    for name, taken in actions.items():
        if (mask := observations.get(mask_name(name))) is not None:
            _check_allowed(name, taken, mask[:-1])
    return Episode(observations, actions, rewards, terminated, truncated)


def _checked(batch: Any, layout: Layout, name: str, rows: int) -> Any:
    if layout.children:
        inner = dict(enumerate(batch) if layout.type == "Tuple" else batch)
        for child in layout.children:
            if child.key not in inner:
                raise CorruptError(f"Its '{name}.{child.key}' is missing.")
            inner[child.key] = _checked(inner[child.key], child, f"{name}.{child.key}", rows)
        return inner
    if layout.dtype == "uint8" and len(layout.shape) == 3:
        height, width, channels = layout.shape
        if np.shape(batch) == (rows, height, width * channels):  # see `writing._as_png`
            batch = batch.reshape(rows, *layout.shape)
    return _shaped(name, batch, (rows, *layout.shape))


def _heads(batch: Any, layout: Layout, name: str) -> Iterator[tuple[str, Array]]:
    """The inverse of `Conversion.batched_actions`."""
    if layout.children:
        for child in layout.children:
            yield from _heads(batch[child.key], child, f"{name}.{child.key}")
        return
    values = _finite(name, batch).reshape(len(batch), -1)
    if layout.type == "MultiBinary":
        yield name, _bits(name, values)
    elif layout.type == "Box":
        low, high = np.array(layout.low), np.array(layout.high)
        slack = _ROUNDING * (high - low)
        if ((values < low - slack) | (values > high + slack)).any():
            _warn_of_clipping(name)
        scaled = (2 * values.astype(np.float64) - high - low) / np.where(high > low, high - low, 1)
        yield name, scaled.clip(-1, 1).astype(np.float32)
    else:
        choices = values - np.array(layout.starts)
        _check_inside(name, values, (choices >= 0) & (choices < layout.sizes) & (choices % 1 == 0))
        for (head, _), column in zip(heads_of(layout, name), choices.T, strict=True):
            yield head, column.astype(np.int64)


@functools.cache
def _warn_of_clipping(name: str) -> None:
    log.warning(
        "The dataset's %r goes beyond its bounds. It is clipped, as an environment would clip it.",
        name,
        extra={"once": f"clipped {name}"},
    )


def _shaped(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    array = np.asarray(values)
    if array.shape != shape:
        raise CorruptError(f"Its {name!r} has shape {array.shape}, but should have {shape}.")
    if array.dtype.kind not in "biuf":
        raise CorruptError(f"Its {name!r} holds {array.dtype.name} values, not numbers.")
    return array


def _finite(name: str, values: Array) -> Array:
    if values.dtype.kind == "f":
        _check_inside(name, values, np.isfinite(values), "is not finite")
    return values


def _bits(name: str, values: Array) -> Array:
    _check_inside(name, values, (values == 0) | (values == 1))
    return values.astype(np.bool_)


def _check_mask_count(masks: Any, rows: int) -> None:
    if isinstance(masks, dict | tuple):
        for inner in masks.values() if isinstance(masks, dict) else masks:
            _check_mask_count(inner, rows)
    elif len(masks) != rows:
        raise CorruptError(f"It has {len(masks)} masks, but should have {rows}.")


def _check_allowed(name: str, taken: Array, mask: Array) -> None:
    if taken.dtype == np.bool_:
        allowed = mask | ~taken
    else:  # to the policy, a mask that allows nothing allows everything
        allowed = mask[np.arange(len(taken)), taken] | ~mask.any(axis=1)
    _check_inside(name, taken, allowed, "its mask forbids")


def _check_inside(
    name: str, values: Array, good: Array, problem: str = "is outside its space"
) -> None:
    if not good.all():
        place = tuple(np.argwhere(~good)[0])
        raise CorruptError(
            f"At step {place[0]}, its {name!r} holds {values[place]}, which {problem}."
        )


def require_minari() -> None:
    for module in ("minari", "h5py", "PIL"):
        require(module, f"The 'datasets' extra ({module})", install_command("datasets"))


class Dataset:
    """A Minari dataset, opened for reading.

    It keeps no file open and nothing about an episode, so its size never grows.
    """

    def __init__(self, source: str) -> None:
        require_minari()
        import minari
        from minari.dataset.minari_storage import MinariStorage

        self._source = source
        self._described = dict[bool, Spaces]()
        with _raising(ConfigError, f"dataset.path {source!r} is not a readable Minari dataset. "):
            folder = _find(source)
            metadata = MinariStorage.read_raw_metadata(folder)
            if (version := metadata["minari_version"]) not in minari.supported_dataset_versions:
                raise ConfigError(f"Minari {minari.__version__} cannot read those of {version}.")
            if not {"observation_space", "action_space"} <= metadata.keys():
                raise ConfigError("It lists no spaces, and Minari would run its code to get them.")
            self._storage = MinariStorage.read(folder)
            self._observation_space, self._action_space = (
                _in_written_order(getattr(self._storage, key), json.loads(metadata[key]))
                for key in ("observation_space", "action_space")
            )
            self.episodes = int(metadata["total_episodes"])
            self.steps = int(metadata["total_steps"])
            if min(self.episodes, self.steps) < 1:
                raise ConfigError("It is empty.")
            self._recorded_by_method = metadata.get(MASK_SOURCE_KEY) == "method"
        self.env = _env_of(metadata)
        """Where it was recorded. None if it does not say, or names code to import."""

    def spaces(self, action_masks: bool = True) -> Spaces:
        """As its dtypes suggest. A run may read its grids otherwise."""
        from ..envs.describe import describe

        if action_masks not in self._described:
            with _raising(ConfigError, f"The spaces of dataset.path {self._source!r} are unfit. "):
                self._described[action_masks] = describe(
                    self._observation_space, self._action_space, action_masks, self._mask_source
                )
        return self._described[action_masks]

    def _as_in(self, run: Spaces) -> Spaces:
        """Its own spaces, with each grid read as that run reads it."""
        own = self.spaces(bool(run.mask_source))
        theirs = grids_of(run)
        parts = {
            name: run.observations[name]
            for name, leaf in grids_of(own).items()
            if name in theirs
            and (theirs[name].shape, theirs[name].dtype) == (leaf.shape, leaf.dtype)
        }
        return own.model_copy(update={"observations": own.observations | parts})

    def check(self, spaces: Spaces) -> None:
        """Refuses unless its episodes mean the same in a run with these spaces."""
        ours = _outline(self._as_in(spaces))
        theirs = _outline(spaces)
        for name in theirs | ours:
            if ours.get(name) == theirs.get(name):
                continue
            advice = "Change dataset.path, or env.id, env.args or env.wrappers."
            if name.startswith("mask") and name not in ours:
                advice = "Set env.action_masks to false, or change dataset.path."
            raise ConfigError(
                f"The dataset {self._source} does not fit this run: {name!r} is "
                f"{ours.get(name, 'missing')} in the dataset, and {theirs.get(name, 'missing')} "
                f"in the run. {advice}"
            )

    def read(self, number: int, spaces: Spaces) -> Episode:
        """`spaces` must have passed `check`."""
        conversion = Conversion(self._as_in(spaces))
        raw = self._load(number)
        with _raising(CorruptError), np.errstate(over="ignore"):
            return to_episode(raw, conversion)

    def _load(self, number: int) -> dict[str, Any]:
        with _raising(CorruptError, "It cannot be read. "):
            if self._storage.FORMAT in ("arrow", "parquet"):
                return _read_arrow(self._storage, number)
            (raw,) = self._storage.get_episodes([number])
        return dict(raw)

    @functools.cached_property
    def _mask_source(self) -> MaskSource | None:
        """Minari keeps no list of the infos, so only an episode shows whether masks are there."""
        for number in range(min(self.episodes, _PROBED_EPISODES)):
            with contextlib.suppress(CorruptError):
                if MASK_KEY not in (self._load(number)["infos"] or {}):
                    return None
                return "method" if self._recorded_by_method else "info"
        return None


@contextlib.contextmanager
def _raising(kind: type[HeadraceError], preface: str = "") -> Iterator[None]:
    """Turns any error into ours.

    Minari, HDF5 and Pillow raise nearly every kind of error on bad bytes.
    """
    try:
        yield
    except Stopped:
        raise
    except HeadraceError as error:
        raise kind(f"{preface}{error}") from error
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")
        raise kind(f"{preface}{reason}.") from error


def _read_arrow(storage: Any, number: int) -> dict[str, Any]:
    """Minari itself returns only an episode's first record batch, of 32,767 steps at most."""
    import pyarrow.dataset
    from minari.dataset._storages.arrow_storage import _decode_info, _decode_space

    files = pyarrow.dataset.dataset(
        f"{storage.data_path}/{number}",
        format=storage.FORMAT,
        ignore_prefixes=["_", ".", "metadata.json"],
    )
    table = files.to_table()
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    return {
        "observations": _decode_space(storage.observation_space, columns["observations"]),
        "actions": _decode_space(storage.action_space, columns["actions"][:-1]),
        "infos": _decode_info(columns["infos"]) if "infos" in columns else {},
        **{
            key: np.asarray(columns[key])[:-1] for key in ("rewards", "terminations", "truncations")
        },
    }


def _find(source: str) -> Path:
    from minari.storage.datasets_root_dir import get_dataset_path

    folder = Path(source).expanduser()
    if not folder.exists() and re.fullmatch(r"\w[\w/-]*-v\d+", source):
        folder = get_dataset_path(source)
        if not folder.exists():
            raise ConfigError(f"There is no {folder}. To fetch it: minari download {source}")
    if not folder.is_dir():
        raise ConfigError("There is no such folder.")
    return (folder / "data" if (folder / "data").is_dir() else folder).resolve()


def _in_written_order(space: Any, written: dict[str, Any]) -> Any:
    """Minari sorts a Dict's keys as it loads, but a flat mask lists the heads in their order."""
    from gymnasium.spaces import Dict, Tuple

    inner = written.get("subspaces", ())
    if isinstance(space, Dict):
        return Dict([(key, _in_written_order(space[key], inner[key])) for key in inner])
    if isinstance(space, Tuple):
        return Tuple(map(_in_written_order, space, inner))
    return space


def _env_of(metadata: dict[str, Any]) -> EnvConfig | None:
    import gymnasium

    try:
        if ENV_KEY in metadata:
            config = EnvConfig.model_validate(metadata[ENV_KEY])
        else:
            spec = json.loads(metadata["env_spec"])
            if spec.get("additional_wrappers"):
                return None
            usual: dict[str, Any] = {}
            if known := gymnasium.registry.get(spec["id"]):
                usual = known.kwargs | {"max_episode_steps": known.max_episode_steps}
            args = spec["kwargs"] | {"max_episode_steps": spec["max_episode_steps"]}
            args.pop("render_mode", None)
            changed = {key: value for key, value in args.items() if value != usual.get(key)}
            config = EnvConfig(id=spec["id"], args=changed)
    except (AttributeError, KeyError, TypeError, ValueError):  # the episodes are good without it
        return None
    return None if user_modules(config) else config


def _outline(spaces: Spaces) -> dict[str, str]:
    """All that gives each array its meaning, in words."""
    found = {name: str(part) for name, part in spaces.observations.items()} | {
        name: f"{head.kind} of size {head.size}" for name, head in spaces.actions.items()
    }
    if spaces.observation_layout and spaces.action_layout:
        for name, _, leaf in leaves(spaces.observation_layout, "observation"):
            found[name] += f" from {leaf.starts}" if any(leaf.starts) else ""
        for name, _, leaf in leaves(spaces.action_layout, "action"):
            for index, (head, _) in enumerate(heads_of(leaf, name)):
                if leaf.type == "Box":
                    found[head] += f" from {_bounds(leaf.low)} to {_bounds(leaf.high)}"
                elif any(leaf.starts):
                    found[head] += f" from {leaf.starts[index]}"
    return found


def _bounds(values: tuple[float, ...]) -> str:
    words = [f"{value + 0.0:g}" for value in values]  # the sum turns -0 into 0
    return words[0] if len(set(words)) == 1 else f"({', '.join(words)})"


def _blank(spec: RunSpec, piece: Piece, feeder: str) -> Arrays:
    fields = {
        name: np.zeros((field.rows or 0, *field.shape), field.dtype)
        for name, field in trajectory_fields(spec, {}).items()
    }
    fields["run"][0] = spec.tag
    fields["piece"][0] = piece
    return fields | {"actor": np.frombuffer(feeder.encode(), np.uint8)}


def mark_of_damage(spec: RunSpec, order: int, feeder: str) -> Arrays:
    return _blank(spec, Piece(order, 0, 1, 0), feeder)


def cut(episode: Episode, spec: RunSpec, order: int, feeder: str) -> Iterator[Arrays]:
    length = spec.actor.unroll
    total = len(episode.rewards)
    ends = {"terminated": episode.terminated, "truncated": episode.truncated}
    by_step = {**episode.actions, "reward": episode.rewards, **ends}
    for place, start in enumerate(range(0, total, length)):
        steps = min(length, total - start)
        fields = _blank(spec, Piece(order, place, math.ceil(total / length), steps), feeder)
        for name, values in by_step.items():
            fields[name][:steps] = values[start : start + steps]
        for name, frames in episode.observations.items():
            # Before its start, an episode's first frame fills the stack.
            times = np.arange(start + length + 1 - len(fields[name]), start + length + 1)
            fields[name] = frames[times.clip(0, total)]
            if final_name(name) in fields and (fields["truncated"] | fields["terminated"]).any():
                fields[final_name(name)] = frames[-1:]
        yield fields
