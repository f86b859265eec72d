"""Imports the user's own code and the optional dependencies, with errors that say what to do."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import json
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Annotated, Any, TypeVar
from urllib.parse import urlparse
from urllib.request import url2pathname

from pydantic import AfterValidator

from .errors import ConfigError, suggest
from .objects import GIVEN, allow_imports_from_working_directory, given_object, is_given
from .stopping import keeping_handlers

Base = TypeVar("Base")


def is_import_path(text: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", text))


def _check_import_path(text: str) -> str:
    if not is_import_path(text):
        raise ValueError("should be an import path, as in my_module:MyClass")
    return text


ImportPath = Annotated[str, AfterValidator(_check_import_path)]


def built_in_or_import_path(*names: str) -> AfterValidator:
    """Returns a validator that accepts one of these names, or an import path."""

    def check(text: str) -> str:
        if text in names or is_import_path(text):
            return text
        raise ValueError(f"should be {', '.join(names)} or an import path, as in my_module:MyClass")

    return AfterValidator(check)


def module_of(path: str) -> str:
    """Returns the module of an import path, or "" for the name of something built in."""
    return path.rpartition(":")[0]


def import_module(name: str, setting: str) -> ModuleType:
    if name == GIVEN:  # a label's object is unpickled when it is looked up
        return ModuleType(name)
    allow_imports_from_working_directory()
    try:
        with keeping_handlers():
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        advice = "Install it, or run from its folder"
        if str(error.name).startswith("headrace."):
            advice = "CHANGELOG.md says what has taken its place"
        raise ConfigError(f"Cannot import {name!r} for {setting}: {error}. {advice}.") from None


def import_class(path: str, base: type[Base] | tuple[type[Base], ...], setting: str) -> type[Base]:
    """Imports the class that `path` names, which must be a subclass of `base`.

    Otherwise, allowing a module would be a way to call anything that it has imported.
    """
    bases = base if isinstance(base, tuple) else (base,)
    kinds = " or ".join(kind.__name__ for kind in bases)
    if is_given(path):
        given = given_object(path, setting)
        if isinstance(given, type) and issubclass(given, base):
            return given
        raise ConfigError(f"{setting}: {path} should be a subclass of {kinds}.")
    module_name, _, name = path.partition(":")
    module = import_module(module_name, setting)
    known = {n: v for n, v in vars(module).items() if isinstance(v, type) and issubclass(v, base)}
    found = getattr(module, name, None)
    if isinstance(found, type) and issubclass(found, base):
        return found
    hint = suggest(name, known) if known else ""
    raise ConfigError(f"{setting}: {module_name} has no {kinds} named {name!r}. {hint}")


def import_factory(
    path: str, base: type[Base] | tuple[type[Base], ...], setting: str
) -> Callable[..., Base]:
    """Returns what builds a `base`: the class that `path` names, or any callable from Python.

    Stored settings can thus never name a function. A callable may return anything, so check that.
    """
    if not is_given(path):
        return import_class(path, base, setting)
    factory: Callable[..., Base] = given_object(path, setting)
    return factory


def check_arguments(make: Callable[..., Any], arguments: Mapping[str, Any], setting: str) -> None:
    """Raises unless `make` accepts one positional argument followed by `arguments`."""
    try:
        inspect.signature(make).bind(None, **arguments)
    except TypeError as error:
        name = getattr(make, "__name__", repr(make))
        raise ConfigError(f"{setting} do not suit {name}: {error}.") from None


def install_command(extra: str) -> str:
    """Returns the pip command for an extra, from this copy's source: Headrace is in no index."""
    origin = json.loads(
        importlib.metadata.distribution("headrace").read_text("direct_url.json") or "{}"
    )
    url = origin.get("url", "")
    target = [f".[{extra}]"]
    if "vcs_info" in origin:
        target = [f"headrace[{extra}] @ {origin['vcs_info']['vcs']}+{url}"]
    elif origin.get("dir_info", {}).get("editable"):
        target = ["-e", f"{url2pathname(urlparse(url).path)}[{extra}]"]
    elif url:
        target = [f"headrace[{extra}] @ {url}"]
    return shlex.join([sys.executable, "-m", "pip", "install", *target])


def require(module: str, purpose: str, command: str) -> None:
    if not importlib.util.find_spec(module):
        raise ConfigError(f"{purpose} is not installed. Install it with: {command}")


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if not importlib.util.find_spec(module):
            require(module, f"The {extra!r} extra ({module})", install_command(extra))


def require_environments() -> None:
    require_extra("actor", "gymnasium")


def require_video() -> None:
    require_extra("video", "imageio", "av")


def require_training() -> None:
    require_extra("train", "torch", "gymnasium", "safetensors", "tensorboardX")
