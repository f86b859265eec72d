"""Converts a Python caller's settings to those that a file could hold, plus the run's objects."""

import contextlib
import functools
import hashlib
import io
import itertools
import os
import pickle
import re
import secrets
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from pydantic import BaseModel
from ruamel.yaml import YAML

from ..core.errors import ConfigError
from ..core.objects import GIVEN, Objects, current_objects, is_given
from ..core.settings import MOST_LEVELS, Raw
from ..envs.names import GAMES
from ..experiment.sources import read_source
from ..runs.checkpoints import readable_states
from ..runs.folder import CONFIG

_TAKES_OBJECT = re.compile(
    r"(?P<env>env)(\.id)?|(?P<group>network|algorithm|(env\.wrappers|loggers)(\.\d+)?)(\.type)?"
    r"|(?P<data>dataset|demonstrations)(\.path)?"
)
"""These settings take an object in place of a name, in their short form or their long one."""
_LISTS = ("env.wrappers", "loggers")

_remembered: dict[tuple[int, float], Objects] = {}
"""These are the objects of the runs that this process trained, by their newest checkpoint."""


def _identity(folder: Path) -> tuple[int, float] | None:
    """Returns what tells a run from a later one in the same folder, even after it is moved."""
    states = list(readable_states(folder).values())
    return (states[-1].spec.first_version, states[-1].seconds) if states else None


def remember_objects(folder: Path, objects: Objects) -> None:
    if identity := _identity(folder):
        _remembered[identity] = objects


def recall_objects(folder: Path) -> Objects:
    """Returns the objects with which this process trained the run, if it did."""
    identity = _identity(folder)
    return (identity and _remembered.get(identity)) or current_objects()


def stored_labels(folder: Path) -> set[tuple[str, str]]:
    """Returns each setting that is a label in the run's config.yaml or in a checkpoint, with it."""
    stored = [
        {"env": spec.env.model_dump(), "network": dict(spec.network), "algorithm": spec.agent}
        for spec in (state.spec for state in readable_states(folder).values())
    ]
    with contextlib.suppress(ConfigError):  # a policy needs only its checkpoint
        stored.append(read_source(str(folder / CONFIG)))
    return {found for settings in stored for found in _labels_in(settings, "")}


def policy_labels(folder: Path) -> set[tuple[str, str]]:
    """Returns those of the stored labels that the run's policy is built from."""
    return {each for each in stored_labels(folder) if each[0].startswith(("network", "algorithm"))}


def _labels_in(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list | tuple):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _labels_in(inner, f"{key}.{name}".lstrip("."))
    elif setting := _object_setting(key):
        label = str(value).removeprefix(f"{GAMES}:")
        if is_given(label):
            yield setting, label


def _object_setting(key: str) -> str | None:
    """Returns the long form of a key that takes an object, such as `env.id` for `env`."""
    if not (match := _TAKES_OBJECT.fullmatch(key)):
        return None
    if match["data"]:
        return f"{match['data']}.path"
    group = match["group"]
    return "env.id" if match["env"] else f"{group}{'.0' * (group in _LISTS)}.type"


class SettingsConverter:
    """This converter puts a name in the place of each object, and collects the objects' pickles."""

    def __init__(self) -> None:
        self._pickles: dict[str, bytes] = {}
        self._registrations: dict[str, bytes] = {}
        self._stored: set[tuple[str, str]] = set()
        self._labelled: dict[str, Any] = {}
        self._env_ids: set[str] = set()

    def inherit(self, objects: Objects, labels: set[tuple[str, str]]) -> None:
        """Takes over an earlier run's objects. One that is given again replaces the earlier one."""
        self._pickles |= objects.pickles
        self._registrations |= objects.registrations
        self._stored |= labels

    @property
    def objects(self) -> Objects:
        """Returns the objects so far, with the ids that the caller has registered by now."""
        from .packing import pack_registrations

        # A run keeps the registration that it was trained with, unless its id is given again.
        current = pack_registrations(self._env_ids)
        renewed = {env_id: current[env_id] for env_id in self._env_ids & current.keys()}
        return Objects(self._pickles, current | self._registrations | renewed)

    def convert(self, settings: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """Returns each key, which may be dotted, with a value of numbers, text, lists and dicts."""
        return [(key, self.plain(value, key)) for key, value in settings.items()]

    def plain(self, value: Any, key: str) -> Any:
        """Returns the value of the setting `key` as a file could hold it."""
        if key.count(".") >= MOST_LEVELS:
            raise ConfigError(f"Settings may be nested {MOST_LEVELS} deep at most.")
        if isinstance(value, BaseModel):
            value = value.model_dump(exclude_unset=True)
        if isinstance(value, Mapping):
            group = _with_objects_bound(value, key)
            return {name: self.plain(inner, f"{key}.{name}") for name, inner in group.items()}
        if isinstance(value, list | tuple | range):
            if _object_setting(key) == "env.id":
                raise ConfigError(
                    f"{key} takes one environment, and not a list. Give one class or function, and "
                    "the number of copies as actor={'envs': N}."
                )
            return [self.plain(inner, f"{key}.{index}") for index, inner in enumerate(value)]
        if _is_scalar(value):
            value = _as_scalar(value)
            if isinstance(value, str) and _object_setting(key) == "env.id":
                self._env_ids.add(value)
            return value
        if setting := _object_setting(key):
            return self._name(value, setting)
        if key.endswith(".activation"):
            raise ConfigError(f"{key} takes a name, such as 'relu' or 'tanh', and not a class.")
        if callable(value) and key.startswith("algorithm."):
            raise ConfigError(
                f"{key} takes no function. Write a schedule, as in {{'start': 3e-4, 'end': 0}}."
            )
        raise ConfigError(
            f"{key} should hold only numbers, text, paths, lists and dicts, and not a "
            f"{type(value).__name__}. An object can be the environment, a wrapper, the network, "
            "the algorithm or a logger, or be in the `args` of one of the first three, if that is "
            "given as an object too."
        )

    def _name(self, value: Any, setting: str) -> str:
        """Returns the import path or the label that stands for an object."""
        from .packing import import_path_of, pack, pack_environment

        if setting == "env.id" and isinstance(value, ModuleType):  # as PettingZoo's games are
            return f"{GAMES}:{value.__name__}"
        earlier = {label for place, label in self._stored if place == setting}
        if setting.endswith(".path"):
            label = f"{GIVEN}:{setting.partition('.')[0]}"
            self._pickles[label] = pickle.dumps(_written_out(value, setting))
            return label
        _check_kind(value, setting)
        path = import_path_of(value)
        if path and not earlier:
            return path
        data = (pack_environment if setting == "env.id" else pack)(value, setting)
        self._pickles |= dict.fromkeys(earlier, data)  # older checkpoints have these names
        if path:
            return path
        inherited = self._pickles.keys() - self._labelled.keys()
        taken = (inherited | {label for _, label in self._stored}) - earlier
        taken |= {label for label, other in self._labelled.items() if other is not value}
        stem = f"{GIVEN}:{_name_of(value)}"
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        label = next(name for name in names if name not in taken)
        self._labelled[label] = value
        self._pickles[label] = data
        return label


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Returns a folder that lasts as long as this process, as its runs' other objects do."""
    return tempfile.TemporaryDirectory(prefix="headrace-")


def _written_out(frame: Any, setting: str) -> Path:
    """Writes a DataFrame to a file, which spares each of a run's processes a copy in memory."""
    from ..offline.tables import write_parquet

    path = Path(_scratch_folder().name, secrets.token_hex(8))
    write_parquet(frame, path, setting)
    with path.open("rb") as file:  # many runs on one frame need only one file
        folder = path.with_name(hashlib.file_digest(file, "sha256").hexdigest()[:16])
    folder.mkdir(exist_ok=True)
    return path.replace(folder / "DataFrame")


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float | np.generic | os.PathLike | None)


def _as_scalar(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(str(value))  # float32(0.99) is 0.99, and not 0.9900000095
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        return "".join(value)  # the text itself, even of an enum's member
    return next((kind(value) for kind in (bool, int, float) if isinstance(value, kind)), None)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(name, str) and _is_plain(inner) for name, inner in value.items())
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else _is_scalar(value)


def _with_objects_bound(group: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Moves the `args` that no file could hold into the class or function that takes them."""
    head = "id" if key == "env" else "type"
    make, arguments = group.get(head), group.get("args")
    can_bind = key.startswith(("env", "network")) and _object_setting(key) and callable(make)
    if not (can_bind and isinstance(arguments, Mapping)):
        return group
    if not (bound := {name: value for name, value in arguments.items() if not _is_plain(value)}):
        return group
    others = {name: value for name, value in arguments.items() if name not in bound}
    return {**group, head: functools.partial(group[head], **bound), "args": others}


def _check_kind(value: Any, setting: str) -> None:
    from .packing import is_environment

    kind = type(value).__name__
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.nn.Module):
        raise ConfigError(
            f"{setting} takes a class, and not an instance of {kind}: each process builds its own. "
            f"Give {kind}, or for a network a function such as `lambda shapes: {kind}(...)`."
        )
    if setting == "env.id":
        if not (callable(value) or is_environment(value) or kind == "EnvSpec"):
            raise ConfigError(
                f"env takes an id, a class, an environment or a function that returns one, and not "
                f"a {kind}."
            )
    elif setting.startswith(("algorithm", "loggers")) and not isinstance(value, type):
        advice = " An object with after_update goes in `hooks`." * setting.startswith("loggers")
        raise ConfigError(f"{setting} takes a name or a class, and not a {kind}.{advice}")
    elif not callable(value):
        raise ConfigError(f"{setting} takes a class or a function, and not an instance of {kind}.")


def _name_of(value: Any) -> str:
    while isinstance(value, functools.partial):
        value = value.func
    if type(value).__name__ == "EnvSpec":
        name = value.name
    elif callable(value):
        name = getattr(value, "__name__", type(value).__name__)
    else:
        name = type(getattr(value, "unwrapped", value)).__name__
    return re.sub(r"\W+", "_", name.strip("<>"))


def gathered(settings: Any, keywords: Mapping[str, Any]) -> Raw:
    """Returns a call's `settings`, followed by its keywords."""
    if not isinstance(settings, Mapping | None):
        raise ConfigError(f"`settings` takes a dict, and not {settings!r}.")
    first = {str(key): value for key, value in (settings or {}).items()}
    for key in first.keys() & keywords.keys():
        raise ConfigError(f"{key!r} is given both in `settings` and as a keyword. Remove one.")
    return {**first, **keywords}


def source_path(source: Any) -> str | None:
    if not isinstance(source, str | os.PathLike | None):
        keyword = "settings" if isinstance(source, Mapping) else "env"
        raise ConfigError(
            f"The first argument is a preset's name or a YAML file. Give this as {keyword}=..."
        )
    return os.fspath(source) if source else None


def as_assignments(changes: list[tuple[str, Any]]) -> list[str]:
    """Returns converted settings in the form that `--set` takes."""
    assignments = []
    for key, value in changes:
        text = io.StringIO()
        YAML(typ="safe", pure=True).dump(value, text)
        assignments.append(f"{key}={text.getvalue()}")
    return assignments
