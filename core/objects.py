"""Holds the classes, functions and environments that a Python caller gave in place of names.

In the settings, and so in config.yaml and checkpoints, such an object is the label `python:NAME`.
The object itself is never stored. `api/packing.py` pickles it, and each parent hands it to its own
children (see `child.py`). Nothing from the network or from a run folder is ever unpickled.
"""

import contextlib
import contextvars
import functools
import hashlib
import importlib
import io
import pickle
import re
import secrets
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .errors import ConfigError
from .stopping import keeping_handlers

GIVEN = "python"
"""This word stands where an import path has its module."""

_EXAMPLES = {
    "env.wrappers": ('env={"wrappers": [...]}', "env.wrappers=[my_module:MyWrapper]"),
    "env": ("env=...", "env.id=my_module:MyEnv"),
    "network": ("network=...", "network.type=my_module:MyNetwork"),
    "algorithm": ("algorithm=...", "algorithm.type=my_module:MyAgent"),
    "loggers": ("loggers=[...]", "loggers=[my_module:MyLogger]"),
}


class Objects:
    """The objects of one run, as they were when the caller gave them."""

    def __init__(
        self,
        pickles: Mapping[str, bytes] | None = None,
        registrations: Mapping[str, bytes] | None = None,
    ) -> None:
        """Takes the pickled objects by label, and the caller's pickled `EnvSpec`s by id."""
        self.pickles = dict(pickles or {})
        self.registrations = dict(registrations or {})
        self._loaded: dict[str, Any] = {}
        self._scope = secrets.token_hex(8)

    def __reduce__(self) -> tuple[Any, ...]:
        return Objects, (self.pickles, self.registrations)

    def only(self, labels: Iterable[str]) -> "Objects":
        """Returns those of these objects that it has, and no registrations."""
        return Objects({label: self.pickles[label] for label in labels if label in self.pickles})

    def load(self, label: str) -> Any:
        if label not in self._loaded:
            self._loaded[label] = self.unpickle(self.pickles[label])
        return self._loaded[label]

    def unpickle(self, data: bytes) -> Any:
        allow_imports_from_working_directory()
        with keeping_handlers():
            return _Unpickler(data, self._scope).load()

    @functools.cached_property
    def env_specs(self) -> dict[str, Any]:
        """Returns the registrations that can be unpickled here. Most are of no use to the run."""
        specs = {}
        for env_id, data in self.registrations.items():
            with contextlib.suppress(Exception):
                specs[env_id] = self.unpickle(data)
        # The package that made a registration makes it again when its entry point is imported.
        ids = "|".join(map(re.escape, specs))
        warnings.filterwarnings("ignore", f".*Overriding environment ({ids}) already")
        return specs


class _Unpickler(pickle.Unpickler):
    """This unpickler keeps the classes that it builds apart from those of other scopes.

    cloudpickle gives each class that it pickles by value an id, and unpickles it over any class
    with that id. That would rewrite the caller's own class, or the class of another run.
    """

    def __init__(self, data: bytes, scope: str) -> None:
        super().__init__(io.BytesIO(data))
        self._scope = scope

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and name.startswith("_make_skeleton_"):
            return functools.partial(self._make_class, found)
        return found

    def _make_class(self, make: Callable[..., type], *arguments: Any) -> type:
        *definition, class_id, extra = arguments
        return make(*definition, class_id and self._scope + class_id, extra)


_from_parent = Objects()
_in_use: contextvars.ContextVar[Objects] = contextvars.ContextVar("objects")


def adopt(objects: Objects) -> None:
    """Makes the objects that the parent sent those of this whole process."""
    global _from_parent
    _from_parent = objects


@contextlib.contextmanager
def using(objects: Objects) -> Iterator[None]:
    """Resolves labels with one run's objects, in a thread of a caller that may have many runs."""
    token = _in_use.set(objects)
    try:
        yield
    finally:
        _in_use.reset(token)


def current_objects() -> Objects:
    return _in_use.get(_from_parent)


def has_objects() -> bool:
    """Returns whether this process can resolve any label. Registered ids do not count."""
    return bool(current_objects().pickles)


def is_given(path: str) -> bool:
    """Returns whether `path` is a label. Take the prefix `pettingzoo:` off a game's id first."""
    return path.startswith(f"{GIVEN}:")


def given_object(path: str, setting: str) -> Any:
    """Returns the object behind a label, which is unpickled once in each process.

    For `env.id`, that is an `EnvSpec` or a callable that builds a new environment on each call.
    """
    objects = current_objects()
    if path not in objects.pickles:
        raise _not_given(path, setting)
    try:
        return objects.load(path)
    except Exception as error:
        raise ConfigError(
            f"{setting}: {path} cannot be unpickled: {type(error).__name__}: {error}. Give a "
            "function that imports what it needs, and builds it."
        ) from error


def digest_of(name: str) -> str | None:
    """Returns a digest of the object behind a label or a registered id, if this process has one.

    Equal digests mean equal code and data. The same code may get another in a later process.
    """
    objects = current_objects()
    if not (data := objects.pickles.get(name) or objects.registrations.get(name)):
        return None
    without_class_ids = re.sub(rb"[0-9a-f]{32}", b"", data)
    return hashlib.sha256(without_class_ids).hexdigest()[:16]


def _not_given(path: str, setting: str) -> ConfigError:
    if setting.endswith(".path"):
        return ConfigError(
            f"{setting} is a DataFrame that was given from Python, and a run does not store it. "
            f"Give it again, as in train_more(steps, {setting.partition('.')[0]}=frame), or set "
            f"{setting} to a file with the same rows."
        )
    examples = (example for key, example in _EXAMPLES.items() if setting.startswith(key))
    keyword, assignment = next(examples, _EXAMPLES["env"])
    return ConfigError(
        f"{setting} is {path}, an object that was given from Python, and a run stores no code. "
        f"From Python, give it again: load_run(folder, {keyword}). From the command line, put a "
        f"class in a module, and name it: --set '{assignment}'."
    )


def register_given_ids() -> None:
    """Puts the caller's Gymnasium registrations into this process's registry.

    They are unpickled once. A later call is cheap, and restores any that an import has replaced.
    """
    objects = current_objects()
    if objects.registrations:
        importlib.import_module("gymnasium").registry.update(objects.env_specs)


def allow_imports_from_working_directory() -> None:
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)  # last, so that a user's file never shadows a library
