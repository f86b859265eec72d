"""Reads a Minari dataset's episodes, and the environment that it records."""

import contextlib
import functools
import json
import logging
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import ConfigError, CorruptError, HeadraceError
from ..core.imports import require_extra
from ..core.spaces import EnvConfig, MaskSource, Spaces, WrapperConfig
from ..core.stopping import Stopped
from ..envs.conversion import MASK_KEY, Conversion
from ..envs.layout import ActionRange, grids_of, heads_of, leaves
from ..envs.names import user_modules
from .episodes import ROUNDING, DamagedEpisodeError, Dataset, Episode, to_episode

log = logging.getLogger(__name__)

# A recording adds these keys to Minari's metadata.
ENV_KEY = "headrace_env"
MASK_SOURCE_KEY = "headrace_mask_source"

_PROBED_EPISODES = 8
_WATCHING_WRAPPERS = (
    *("Monitor", "RecordEpisodeStatistics", "RecordVideo", "DataCollector", "DataCollectorV0"),
    *("HumanRendering", "RenderCollection", "OrderEnforcing", "PassiveEnvChecker"),
)
"""These wrappers change no observation, action or reward, so a run does without them."""


def require_minari() -> None:
    require_extra("datasets", "minari", "h5py", "PIL")


class MinariDataset(Dataset):
    """This class reads a Minari dataset. It keeps no file open, and nothing about an episode."""

    def __init__(self, source: str, setting: str = "dataset") -> None:
        require_minari()
        import minari
        from minari.dataset.minari_storage import MinariStorage

        self._source = source
        self._setting = f"{setting}.path"
        self._described = dict[bool, Spaces]()
        with _raising(ConfigError, f"{self._setting} {source!r} is no readable Minari dataset. "):
            folder = _find(source)
            metadata = MinariStorage.read_raw_metadata(folder)
            if (version := metadata["minari_version"]) not in minari.supported_dataset_versions:
                raise ConfigError(f"Minari {minari.__version__} cannot read those of {version}.")
            if not {"observation_space", "action_space"} <= metadata.keys():
                raise ConfigError("It lists no spaces, and Minari would run its code to get them.")
            self._storage = MinariStorage.read(folder)
            if self._storage.FORMAT != "hdf5":
                require_extra("datasets", "pyarrow")
            self._observation_space, self._action_space = (
                _in_written_order(getattr(self._storage, key), json.loads(metadata[key]))
                for key in ("observation_space", "action_space")
            )
            self.episodes = int(metadata["total_episodes"])
            self.steps = int(metadata["total_steps"])
            if min(self.episodes, self.steps) < 1:
                raise ConfigError("It is empty.")
            self._recorded_by_method = metadata.get(MASK_SOURCE_KEY) == "method"
        if any(metadata.get(key) for key in (ENV_KEY, "eval_env_spec", "env_spec")):
            try:
                with _raising(ConfigError):
                    self.env = _env_of(metadata)
            except ConfigError as error:  # the episodes are good without it
                self.why_no_env = str(error)

    def spaces(self, action_masks: bool = True) -> Spaces:
        """Returns the spaces as their dtypes suggest. A run may interpret grids differently."""
        from ..envs.describe import describe

        if action_masks not in self._described:
            with _raising(ConfigError, f"The spaces of {self._source} are unfit. "):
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
        in_dataset = _outline(self._spaces_for_run(spaces))
        in_run = _outline(spaces)
        for name in in_run | in_dataset:
            if in_dataset.get(name) == in_run.get(name):
                continue
            advice = f"Change {self._setting}, or env.id, env.args or env.wrappers."
            if name.startswith("mask") and name not in in_dataset:
                advice = f"Set env.action_masks to false, or change {self._setting}."
            raise ConfigError(
                f"The dataset {self._source} does not fit this run: {name!r} is "
                f"{in_dataset.get(name, 'missing')} in the dataset, and "
                f"{in_run.get(name, 'missing')} in the run. {advice}"
            )

    def read(self, number: int, spaces: Spaces) -> Episode:
        conversion = Conversion(self._spaces_for_run(spaces))
        steps = self.steps // self.episodes
        try:
            with _raising(CorruptError), np.errstate(over="ignore"):
                raw = self._load(number)
                steps = len(raw["rewards"])
                episode = to_episode(raw, conversion)
        except CorruptError as error:
            raise DamagedEpisodeError(str(error), steps) from error
        assert conversion.spaces.action_layout
        for name, path, leaf in leaves(conversion.spaces.action_layout, "action"):
            if leaf.type == "Box":
                values = np.reshape(
                    functools.reduce(operator.getitem, path, raw["actions"]), (steps, -1)
                )
                _, scale, low, high = ActionRange.of(leaf)
                if (abs(values - values.clip(low, high)) > 2 * ROUNDING * scale).any():
                    _warn_of_clipping(name)
        return episode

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


@functools.cache
def _warn_of_clipping(name: str) -> None:
    log.warning(
        "The dataset's %r goes beyond its bounds. It is clipped, as an environment would clip it.",
        name,
        extra={"once": f"clipped {name}"},
    )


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
    if not folder.exists():
        folder = get_dataset_path(source)
        if not folder.exists():
            raise ConfigError(f"There is no {folder}. To fetch it: minari download {source}")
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


def _env_of(metadata: dict[str, Any]) -> EnvConfig:
    """Returns the environment for evaluation, or else that of the recording.

    Raises ConfigError if it would import a module, since a dataset must not run code.
    """
    if ENV_KEY in metadata:
        config = EnvConfig.model_validate(metadata[ENV_KEY])
        if modules := user_modules(config):
            raise ConfigError(f"It needs the module {min(modules)!r}.")
        return config
    spec = json.loads(metadata.get("eval_env_spec") or metadata["env_spec"])
    if modules := user_modules(EnvConfig(id=spec["id"])):
        raise ConfigError(f"It needs the module {min(modules)!r}.")
    listed = spec.get("additional_wrappers") or ()
    wrappers = [_wrapper_of(each) for each in listed if each["name"] not in _WATCHING_WRAPPERS]
    return EnvConfig(id=spec["id"], args=_changed_arguments(spec), wrappers=tuple(wrappers))


def _wrapper_of(listed: dict[str, Any]) -> WrapperConfig:
    name = listed["name"]
    is_gymnasiums = str(listed.get("entry_point")).startswith("gymnasium.wrappers.")
    if not is_gymnasiums or listed.get("kwargs") is None:
        raise ConfigError(f"It has the wrapper {name}, which a dataset may not build.")
    if name == "NormalizeObservation":
        raise ConfigError(f"It has the wrapper {name}, whose statistics were not recorded.")
    return WrapperConfig(type=f"gymnasium.wrappers:{name}", args=listed["kwargs"])


def _changed_arguments(spec: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of a recorded environment that its registration does not imply."""
    import gymnasium

    args = {key: value for key, value in spec["kwargs"].items() if key != "render_mode"}
    implied = {}
    if registered := gymnasium.registry.get(spec["id"]):
        implied = registered.kwargs | {"max_episode_steps": registered.max_episode_steps}
        implied = json.loads(json.dumps(implied, default=repr))  # tuples were recorded as lists
    if limit := spec.get("max_episode_steps"):  # with none, an evaluation might never end
        args["max_episode_steps"] = limit
    return {key: value for key, value in args.items() if (key, value) not in implied.items()}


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
