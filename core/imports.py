"""Finds the user's own code by its import path, `module:Class`."""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Annotated, TypeVar

from pydantic import AfterValidator

from .errors import ConfigError
from .stopping import keeping_handlers
from .suggest import suggest

Base = TypeVar("Base")


def is_import_path(text: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", text))


def _check_import_path(text: str) -> str:
    if not is_import_path(text):
        raise ValueError("should be an import path, as in my_module:MyClass")
    return text


ImportPath = Annotated[str, AfterValidator(_check_import_path)]


def built_in_or_import_path(*names: str) -> AfterValidator:
    def check(text: str) -> str:
        if text in names or is_import_path(text):
            return text
        raise ValueError(f"should be {', '.join(names)} or an import path, as in my_module:MyClass")

    return AfterValidator(check)


def module_of(path: str) -> str:
    """Empty for the name of something built in."""
    return path.rpartition(":")[0]


def import_module(name: str, setting: str) -> ModuleType:
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)  # last, so that a user's file never shadows a library
    try:
        with keeping_handlers():
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"Cannot import {name!r} for {setting}: {error}. Install it, or run from its folder."
        ) from None


def import_class(path: str, base: type[Base] | tuple[type[Base], ...], setting: str) -> type[Base]:
    """Only subclasses of `base`: an allowed module is no way to call whatever it has imported."""
    module_name, _, name = path.partition(":")
    module = import_module(module_name, setting)
    known = {n: v for n, v in vars(module).items() if isinstance(v, type) and issubclass(v, base)}
    found = getattr(module, name, None)
    if isinstance(found, type) and issubclass(found, base):
        return found
    kinds = " or ".join(kind.__name__ for kind in (base if isinstance(base, tuple) else (base,)))
    hint = suggest(name, known) if known else ""
    raise ConfigError(f"{setting}: {module_name} has no {kinds} named {name!r}. {hint}")
