"""Turns a failed validation of settings into one line that names the setting."""

import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from .errors import ConfigError
from .suggest import suggest

Model = TypeVar("Model", bound=BaseModel)

_LONGEST_SHOWN = 120


def validate(model: type[Model], values: Any, prefix: str = "") -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as failure:
        # A misspelt key also makes the real one missing, and is the better thing to report.
        error = min(failure.errors(), key=lambda e: e["type"] != "extra_forbidden")
    path = [str(part) for part in error["loc"] if part != "[key]"]
    name = ".".join(filter(None, [prefix, *path]))
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    match error["type"]:
        case "extra_forbidden":
            raise ConfigError(f"Unknown setting {name!r}. {_nearest_key(model, path)}")
        case "missing":
            raise ConfigError(f"The setting {name!r} is missing.")
        case "literal_error":
            choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            hint = suggest(str(error["input"]), choices)
            raise ConfigError(f"Bad value {_brief(error['input'])} for {name!r}. {hint}")
        case "byte_size" | "byte_size_unit":
            message = "should be a size such as 64MB or 1GiB"
        case "tuple_type":
            message = "should be a list"
        case "model_type" | "dict_type":
            message = "should be a group of settings"
            if keys := list(_group(model, path).model_fields):
                message += f", such as {name}.{keys[0]}"
        case "value_error" if isinstance(error["input"], dict) and "args" not in path:
            raise ConfigError(f"Bad settings{f' in {name!r}' if name else ''}: {message}.")
    raise ConfigError(f"Bad value {_brief(error['input'])} for {name!r}: {message}.")


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


class _NoSettings(BaseModel):
    pass


def _group(model: type[BaseModel], path: Sequence[str]) -> type[BaseModel]:
    kind: Any = model
    for part in path:
        if typing.get_origin(kind) is dict:
            kind = typing.get_args(kind)[1]
        elif typing.get_origin(kind) is tuple:
            kind = typing.get_args(kind)[0]
        else:
            kind = _unless_none(kind.model_fields[part].annotation)
    return kind if _is_group(kind) else _NoSettings


def _unless_none(kind: Any) -> Any:
    return typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind


def _is_group(kind: Any) -> typing.TypeGuard[type[BaseModel]]:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def setting_names(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        if _is_group(kind := _unless_none(field.annotation)):
            yield from (f"{name}.{inner}" for inner in setting_names(kind))


def _nearest_key(model: type[BaseModel], path: Sequence[str]) -> str:
    """A key that is spelt right but stands in the wrong group is shown its place."""
    elsewhere = [name for name in setting_names(model) if name.rpartition(".")[2] == path[-1]]
    return (
        suggest(elsewhere[0], elsewhere)
        if elsewhere
        else suggest(path[-1], _group(model, path[:-1]).model_fields)
    )
