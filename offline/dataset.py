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
from ..envs.conversion import MASK_KEY, Conversion, split_into_heads
from ..envs.layout import ActionRange, grids_of, heads_of, leaves
from ..envs.names import user_modules
from ..envs.rows import Arrays

log = logging.getLogger(__name__)

_ROUNDING = 1e-5  # a continuous action may pass its bounds by this fraction of its range

# A recording adds these keys to Minari's metadata.
ENV_KEY = "headrace_env"
MASK_SOURCE_KEY = "headrace_mask_source"

_PROBED_EPISODES = 8


class Episode(NamedTuple):
    observations: Arrays
    """The observations include the masks, and have one row more than there are steps."""
    actions: Arrays
    rewards: Array
    terminated: Array
    truncated: Array
    """The last step is either terminated or truncated, and no other step is either."""


def to_episode(raw: dict[str, Any], conversion: Conversion) -> Episode:
    """Validates and converts an episode as Minari gives it. Raises CorruptError for a bad one."""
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
    """Yields each head's name and actions. It raises for those that do not fit."""
    if layout.children:
        for child in layout.children:
            yield from _heads(batch[child.key], child, f"{name}.{child.key}")
        return
    values = _finite(name, batch).reshape(len(batch), -1)
    if layout.type == "MultiBinary":
        values = _bits(name, values)
    elif layout.type == "Box":
        _, scale, low, high = ActionRange.of(layout)
        slack = 2 * _ROUNDING * scale
        if ((values < low - slack) | (values > high + slack)).any():
            _warn_of_clipping(name)
    else:
        choices = values - np.array(layout.starts)
        _check_inside(name, values, (choices >= 0) & (choices < layout.sizes) & (choices % 1 == 0))
    yield from split_into_heads(values, layout, name).items()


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
    """This class reads a Minari dataset.

    It keeps no file open and nothing about an episode, so its memory use never grows.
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
        """The recording environment is None if it is unknown, or if it names code to import."""

    def spaces(self, action_masks: bool = True) -> Spaces:
        """Returns the spaces as their dtypes suggest. A run may interpret grids differently."""
        from ..envs.describe import describe

        if action_masks not in self._described:
            with _raising(ConfigError, f"The spaces of dataset.path {self._source!r} are unfit. "):
                self._described[action_masks] = describe(
                    self._observation_space, self._action_space, action_masks, self._mask_source
                )
        return self._described[action_masks]

    def _spaces_for_run(self, run: Spaces) -> Spaces:
        """Returns the dataset's spaces, with each grid interpreted as the run interprets it."""
        own = self.spaces(bool(run.mask_source))
        run_grids = grids_of(run)
        parts = {
            name: run.observations[name]
            for name, leaf in grids_of(own).items()
            if name in run_grids
            and (run_grids[name].shape, run_grids[name].dtype) == (leaf.shape, leaf.dtype)
        }
        return own.model_copy(update={"observations": own.observations | parts})

    def check(self, spaces: Spaces) -> None:
        """Raises unless the episodes have the same meaning in a run with these spaces."""
        in_dataset = _outline(self._spaces_for_run(spaces))
        in_run = _outline(spaces)
        for name in in_run | in_dataset:
            if in_dataset.get(name) == in_run.get(name):
                continue
            advice = "Change dataset.path, or env.id, env.args or env.wrappers."
            if name.startswith("mask") and name not in in_dataset:
                advice = "Set env.action_masks to false, or change dataset.path."
            raise ConfigError(
                f"The dataset {self._source} does not fit this run: {name!r} is "
                f"{in_dataset.get(name, 'missing')} in the dataset, and "
                f"{in_run.get(name, 'missing')} in the run. {advice}"
            )

    def read(self, number: int, spaces: Spaces) -> Episode:
        """Returns an episode, converted for `spaces`, which must have passed `check`."""
        conversion = Conversion(self._spaces_for_run(spaces))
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
        """Looks for masks in the first readable episode, since Minari does not list the infos."""
        for number in range(min(self.episodes, _PROBED_EPISODES)):
            with contextlib.suppress(CorruptError):
                if MASK_KEY not in (self._load(number)["infos"] or {}):
                    return None
                return "method" if self._recorded_by_method else "info"
        return None


@contextlib.contextmanager
def _raising(kind: type[HeadraceError], preface: str = "") -> Iterator[None]:
    """Turns any error in the block into `kind`.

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
    """Reads a whole episode. Minari returns only the first record batch, of up to 32,767 steps."""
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
    """Restores the order of a Dict's keys. Minari sorts them, but a flat mask depends on it."""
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
            defaults: dict[str, Any] = {}
            if registered := gymnasium.registry.get(spec["id"]):
                defaults = registered.kwargs | {"max_episode_steps": registered.max_episode_steps}
            args = spec["kwargs"] | {"max_episode_steps": spec["max_episode_steps"]}
            args.pop("render_mode", None)
            changed = {key: value for key, value in args.items() if value != defaults.get(key)}
            config = EnvConfig(id=spec["id"], args=changed)
    except (AttributeError, KeyError, TypeError, ValueError):  # the episodes are good without it
        return None
    return None if user_modules(config) else config


def _outline(spaces: Spaces) -> dict[str, str]:
    """Describes in words all that gives each array its meaning, by the array's name."""
    found = {name: str(part) for name, part in spaces.observations.items()} | {
        name: f"{head.kind} of size {head.size}" for name, head in spaces.actions.items()
    }
    if spaces.observation_layout and spaces.action_layout:
        for name, _, leaf in leaves(spaces.observation_layout, "observation"):
            found[name] += f" from {leaf.starts}" if any(leaf.starts) else ""
        for name, _, leaf in leaves(spaces.action_layout, "action"):
            for index, (head, _) in enumerate(heads_of(leaf, name)):
                if leaf.type == "Box":
                    found[head] += (
                        f" from {_format_bounds(leaf.low)} to {_format_bounds(leaf.high)}"
                    )
                elif any(leaf.starts):
                    found[head] += f" from {leaf.starts[index]}"
    return found


def _format_bounds(values: tuple[float | None, ...]) -> str:
    words = ["no bound" if value is None else f"{value + 0.0:g}" for value in values]  # -0 is 0
    return words[0] if len(set(words)) == 1 else f"({', '.join(words)})"


def _empty_trajectory(spec: RunSpec, piece: Piece, feeder: str) -> Arrays:
    fields = {
        name: np.zeros((field.rows or 0, *field.shape), field.dtype)
        for name, field in trajectory_fields(spec, {}).items()
    }
    fields["run"][0] = spec.tag
    fields["piece"][0] = piece
    return fields | {"actor": np.frombuffer(feeder.encode(), np.uint8)}


def damage_marker(spec: RunSpec, order: int, feeder: str) -> Arrays:
    """Returns the empty trajectory that tells the learner that an episode is damaged."""
    return _empty_trajectory(spec, Piece(order, 0, 1, 0), feeder)


def cut(episode: Episode, spec: RunSpec, order: int, feeder: str) -> Iterator[Arrays]:
    """Yields an episode as trajectories of `actor.unroll` steps, and pads the last one."""
    length = spec.actor.unroll
    total = len(episode.rewards)
    ends = {"terminated": episode.terminated, "truncated": episode.truncated}
    by_step = {**episode.actions, "reward": episode.rewards, **ends}
    for place, start in enumerate(range(0, total, length)):
        steps = min(length, total - start)
        fields = _empty_trajectory(
            spec, Piece(order, place, math.ceil(total / length), steps), feeder
        )
        for name, values in by_step.items():
            fields[name][:steps] = values[start : start + steps]
        for name, frames in episode.observations.items():
            # Before its start, an episode's first frame fills the stack.
            times = np.arange(start + length + 1 - len(fields[name]), start + length + 1)
            fields[name] = frames[times.clip(0, total)]
            if final_name(name) in fields and (fields["truncated"] | fields["terminated"]).any():
                fields[final_name(name)] = frames[-1:]
        yield fields
