"""Pickles the caller's classes, functions and environments for a run's own processes.

What those processes can import is pickled by name, and everything else by value. The caller's
objects are only read. `core/objects.py` is the receiving side.
"""

import contextlib
import copy
import functools
import gc
import importlib.machinery
import inspect
import io
import linecache
import marshal
import pickle
import random
import site
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from ..core.errors import ConfigError
from ..core.objects import current_objects

_STABLE_MARSHAL = 2
"""Later formats depend on reference counts, so equal code would not give equal bytes."""


def import_path_of(value: Any) -> str | None:
    """Returns `module:Name` for a class that another process can import, and otherwise None."""
    if not isinstance(value, type) or not (module := sys.modules.get(value.__module__)):
        return None
    is_found = getattr(module, value.__name__, None) is value and _is_importable(module)
    return f"{value.__module__}:{value.__name__}" if is_found else None


def _is_importable(module: ModuleType) -> bool:
    """Returns whether importing the module's name in a child would give this same file."""
    if module.__name__ in ("__main__", "__mp_main__"):
        return False
    if not (file := getattr(module, "__file__", None)):  # it is native, or was made in memory
        package = module.__name__.partition(".")[0]
        if package != module.__name__ and package in sys.modules:
            return _is_importable(sys.modules[package])
        return _find_spec(package, None) is not None
    if file.startswith(tuple(site.getsitepackages())):
        return True
    names = module.__name__.split(".")
    folders = None
    for depth in range(1, len(names) + 1):
        if not (spec := _find_spec(".".join(names[:depth]), folders)):
            return False
        folders = list(spec.submodule_search_locations or ())
    return spec is not None and (
        spec.origin == "frozen" or Path(spec.origin or "").resolve() == Path(file).resolve()
    )


def _find_spec(name: str, folders: list[str] | None) -> importlib.machinery.ModuleSpec | None:
    """Looks for a module as a child would: past `sys.modules`, and in the working directory too."""
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):
            if spec := finder.find_spec(name, folders):
                return spec
    if folders is not None:
        return None
    return importlib.machinery.PathFinder.find_spec(name, [str(Path.cwd())])


def is_environment(value: Any) -> bool:
    """Returns whether `value` is an instance of an environment, a vector environment or a game."""
    return all(callable(getattr(type(value), method, None)) for method in ("reset", "step"))


def pack(value: Any, setting: str) -> bytes:
    """Returns the pickle of a network, an agent, a wrapper or a logger."""
    with _explaining(value, setting):
        return _Pickler().dumps(value)


def pack_environment(value: Any, setting: str) -> bytes:
    """Returns the pickle of an `EnvSpec`, or of a callable that builds a new copy on each call."""
    with _explaining(value, setting):
        if hasattr(value, "entry_point") and not callable(value):
            return _pack_spec(value)
        if not is_environment(value):
            pickler = _Pickler()
            data = pickler.dumps(value)
            if isinstance(value, type) or not pickler.has_met_environment:
                return data
        return pickle.dumps(_Copies(_Pickler(reseeds=True).dumps(value), is_environment(value)))


def pack_registrations(needed: Collection[str]) -> dict[str, bytes]:
    """Returns the caller's Gymnasium registry. Only a `needed` id must be possible to pickle."""
    pickles = {}
    for env_id, spec in getattr(sys.modules.get("gymnasium"), "registry", {}).copy().items():
        with _explaining(env_id, "env") if env_id in needed else contextlib.suppress(Exception):
            pickles[env_id] = _pack_spec(spec)
    return pickles


def _pack_spec(spec: Any) -> bytes:
    """Pickles an `EnvSpec`. An entry point such as "__main__:MyEnv" is replaced by its object."""
    spec = copy.copy(spec)
    for field in ("entry_point", "vector_entry_point"):
        if isinstance(path := getattr(spec, field), str):
            name, _, attribute = path.partition(":")
            if (module := sys.modules.get(name)) and not _is_importable(module):
                setattr(spec, field, getattr(module, attribute))
    return _Pickler().dumps(spec)


@contextlib.contextmanager
def _explaining(value: Any, setting: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConfigError(
            f"{setting}: {value!r} cannot be sent to the run's processes ({error}). Give a "
            "function that builds it, and that refers to no open file, lock, window or connection "
            "from outside."
        ) from error


class _Copies:
    """This callable unpickles an environment, or a function that holds one, anew for each call.

    So no two copies share state, even with `lambda: env`.
    """

    def __init__(self, data: bytes, is_instance: bool) -> None:
        self._data = data
        self._is_instance = is_instance

    def __call__(self, **arguments: Any) -> Any:
        if self._is_instance and arguments:
            raise ConfigError("An instance takes no env.args. Give its class, or remove them.")
        loaded = current_objects().unpickle(self._data)
        return loaded if self._is_instance else loaded(**arguments)

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        if self._is_instance:
            return inspect.Signature()
        return inspect.signature(current_objects().unpickle(self._data))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This pickler takes by value whatever a child could not import."""

    def __init__(self, reseeds: bool = False) -> None:
        """With `reseeds`, each unpickling gives the random generators inside a new seed."""
        self._file = io.BytesIO()
        super().__init__(self._file)
        self.has_met_environment = False
        self._reseeds = reseeds
        self._seen_modules = set(cloudpickle.list_registry_pickle_by_value())
        self._cleanup = contextlib.ExitStack()

    def dumps(self, value: Any) -> bytes:
        with self._cleanup:
            self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self._choose_how_to_pickle(value.__name__)
        elif isinstance(value, type | FunctionType):
            self._choose_how_to_pickle(value.__module__)
        elif isinstance(value, CodeType):
            return _load_code, (marshal.dumps(value, _STABLE_MARSHAL), _lines_in_memory(value))
        elif reduction := _reduce_generator(value, self._reseeds):
            return reduction
        elif is_environment(value):
            self.has_met_environment = True
            if type(value).__getstate__.__qualname__ == "EzPickle.__getstate__":
                return self._reduce_rebuilt(value)
        return super().reducer_override(value)

    def _choose_how_to_pickle(self, name: str) -> None:
        if name not in self._seen_modules and (module := sys.modules.get(name)):
            self._seen_modules.add(name)
            if name == module.__name__ and not _is_importable(module):
                cloudpickle.register_pickle_by_value(module)
                self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)

    def _reduce_rebuilt(self, env: Any) -> tuple[Any, ...]:
        """Reduces an `EzPickle` environment, which alone would forget all changes made to it.

        It is built again from its arguments, and then gets the attributes that can be carried.
        """
        attributes = vars(env)
        native = {k: v for k, v in attributes.items() if not _can_be_carried(v, env)}
        tied = _reachable_from(native.values(), env)
        carried = {k: v for k, v in attributes.items() if id(v) not in tied}
        models = {k: v for k, v in native.items() if type(v).__name__ == "MjModel"}
        state = (env.__getstate__(), carried, models)
        return object.__new__, (type(env),), state, None, None, _rebuild


# Tracebacks


def _lines_in_memory(code: CodeType) -> dict[int, str]:
    """Returns the source of code from a notebook's cell, by line number."""
    if Path(code.co_filename).is_file():
        return {}
    last = max((number or 0 for *_, number in code.co_lines()), default=0)
    numbers = range(max(1, code.co_firstlineno), last + 1)
    return {number: linecache.getline(code.co_filename, number) for number in numbers}


def _load_code(data: bytes, source: dict[int, str]) -> CodeType:
    """Loads code with its file's name and its lines, which cloudpickle's tracebacks would lack."""
    code: CodeType = marshal.loads(data)
    if any(source.values()):
        known = dict(enumerate(linecache.getlines(code.co_filename), 1)) | source
        lines = [known.get(number, "\n") for number in range(1, max(known) + 1)]
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


# Random generators


def _global_generators() -> dict[str, Any]:
    return {"random": random.random.__self__, "numpy": np.random.rand.__self__}  # type: ignore[attr-defined]


def _global_generator(name: str) -> Any:
    return _global_generators()[name]


def _reduce_generator(value: Any, reseeds: bool) -> tuple[Any, ...] | None:
    kind = type(value)
    if kind in (random.Random, np.random.RandomState):
        # `from random import random` holds the global generator, which each process seeds itself.
        for name, generator in _global_generators().items():
            if value is generator:
                return _global_generator, (name,)
        return (_new_generator, (kind,)) if reseeds else None
    if reseeds and kind is np.random.Generator:
        return kind, (_Unseeded(type(value.bit_generator)),)
    if reseeds and (torch := sys.modules.get("torch")) and kind is torch.Generator:
        return _new_torch_generator, (kind, value.device)
    return None


class _Unseeded:
    """This stands in a pickle for a NumPy bit generator that is seeded when it is unpickled."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_generator, (self._kind,)


def _new_generator(make: Callable[[int], Any]) -> Any:
    """Seeds a generator from NumPy's global one, which is seeded for each copy as it is built."""
    return make(int(np.random.randint(2**32, dtype=np.int64)))


def _new_torch_generator(kind: type, device: Any) -> Any:
    return _new_generator(kind(device).manual_seed)


# Environments that pickle only their constructor's arguments


def _is_mujoco(value: Any) -> bool:
    return type(value).__module__.startswith("mujoco.")


def _can_be_carried(attribute: Any, env: Any) -> bool:
    """Returns whether an attribute can be pickled, and holds none of a simulator's own memory."""

    class Trial(_Pickler):
        def persistent_id(self, value: Any) -> str | None:
            owner = value
            while isinstance(owner, np.ndarray):
                owner = owner.base
            if _is_mujoco(value) or not (owner is value or isinstance(owner, bytes | None)):
                raise pickle.PicklingError
            return "env" if value is env else None

    try:
        Trial().dumps(attribute)
    except Exception:
        return False
    return True


def _reachable_from(roots: Iterable[Any], env: Any) -> set[int]:
    """Returns the ids of the mutable objects that `roots` hold, other than through `env`."""
    found = set()
    waiting = list(roots)
    shared = (type, ModuleType, FunctionType, int, float, str, type(None))
    while waiting:
        value = waiting.pop()
        if not (id(value) in found or value is env or isinstance(value, shared)):
            found.add(id(value))
            waiting += gc.get_referents(value)
    return found


def _rebuild(env: Any, state: tuple[dict[str, Any], dict[str, Any], dict[str, Any]]) -> None:
    arguments, carried, models = state
    type(env).__init__(env, *arguments["_ezpickle_args"], **arguments["_ezpickle_kwargs"])
    vars(env).update(carried)
    for name, model in models.items():
        _copy_fields(model, getattr(env, name))


def _copy_fields(source: Any, target: Any) -> None:
    """Copies a MuJoCo model in place, because the simulation and the renderer refer to it."""
    for name in dir(source):
        if name.startswith("_") or callable(value := getattr(source, name)):
            continue
        if isinstance(value, np.ndarray):
            if value.flags.writeable:
                getattr(target, name)[...] = value
        elif _is_mujoco(value):
            _copy_fields(value, getattr(target, name))
        elif isinstance(value, int | float) and value != getattr(target, name):
            with contextlib.suppress(AttributeError):  # it is derived from the others
                setattr(target, name, value)
