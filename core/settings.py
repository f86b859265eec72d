"""Defines the base class of settings, reads YAML, and words the errors for bad settings."""

import io
import json
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from .errors import ConfigError, suggest
from .foreign_settings import translate_name, translate_value

Model = TypeVar("Model", bound=BaseModel)

_MAX_SHOWN_LENGTH = 120

MAX_BYTES = 250_000
MOST_LEVELS = 32


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, ser_json_inf_nan="constants"
    )


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


_Number = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(gt=0, lt=2**63), _Number]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63), _Number]
SmallCount = Annotated[int, Field(gt=0, le=4096), _Number]
"""This type counts processes, threads, frames and the like, where more could only be a mistake."""
Positive = Annotated[float, Field(gt=0), _Number]
NotNegative = Annotated[float, Field(ge=0), _Number]
Fraction = Annotated[float, Field(ge=0, le=1), _Number]


def number_or(number: Any, other: Any) -> BeforeValidator:
    """Returns a validator that checks a list or a group as `other`, and all else as `number`.

    A plain union would report a mistake once for each of its members, under their names.
    """
    as_number, as_other = TypeAdapter(number), TypeAdapter(other)

    def check(value: Any) -> Any:
        is_compound = isinstance(value, list | tuple | dict | BaseModel)
        return (as_other if is_compound else as_number).validate_python(value)

    return BeforeValidator(check)


def _at_least_a_byte(size: int) -> int:
    if not 0 < size < 2**63:
        raise ValueError("should be a size above zero, such as 64MB or 1GiB")
    return size


Size = Annotated[ByteSize, _Number, AfterValidator(_at_least_a_byte)]


def _survives_json(value: Any) -> Any:
    try:
        if json.loads(json.dumps(value)) == value:
            return value
    except TypeError:
        pass
    raise ValueError("should hold only numbers, text, lists, and groups whose keys are text")


Arguments = dict[str, Annotated[Any, AfterValidator(_survives_json)]]
"""Arguments go to the user's own code. They travel as JSON, and must arrive unchanged."""

Raw = dict[str, Any]
"""Raw settings are as the user wrote them, before validation."""


def group_of(raw: Raw, key: str) -> Raw:
    """Returns the group under a key, or {} if it is missing or is left for validation to refuse."""
    return raw[key] if isinstance(raw.get(key), dict) else {}


def merge(under: Mapping[str, Any], over: Mapping[str, Any]) -> Raw:
    """Merges two nested groups of settings. Where both have a value, that of `over` wins."""
    merged = dict(under)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def validate(model: type[Model], values: Any, prefix: str = "") -> Model:
    """Returns the validated settings, or raises a ConfigError that names one mistake in a line."""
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
        case "float_parsing" if advice := translate_value(error["input"]):
            name, message = name.removesuffix(".start"), advice
        case "too_short" | "too_long":
            message = message.removeprefix("Tuple ").replace(" after validation", "")
        case "tuple_type":
            message = "should be a list"
        case "model_type" | "dict_type":
            message = "should be a group of settings"
            if keys := list(_group_at(model, path).model_fields):
                message += f", such as {name}.{keys[0]}"
        case "value_error" if isinstance(error["input"], dict) and "args" not in path:
            where = f" in {name!r}" if name else ""
            raise ConfigError(f"Bad settings{where}: {message}.")
    raise ConfigError(f"Bad value {_brief(error['input'])} for {name!r}: {message}.")


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _MAX_SHOWN_LENGTH else f"{text[:_MAX_SHOWN_LENGTH]}..."


class _NoSettings(BaseModel):
    pass


def _group_at(model: type[BaseModel], path: Sequence[str]) -> type[BaseModel]:
    kind: Any = model
    for part in path:
        if typing.get_origin(kind) is dict:
            kind = typing.get_args(kind)[1]
        elif typing.get_origin(kind) is tuple:
            kind = typing.get_args(kind)[0]
        else:
            kind = _without_none(kind.model_fields[part].annotation)
    return kind if _is_group(kind) else _NoSettings


def _without_none(kind: Any) -> Any:
    return typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind


def _is_group(kind: Any) -> typing.TypeGuard[type[BaseModel]]:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def setting_names(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        if _is_group(kind := _without_none(field.annotation)):
            yield from (f"{name}.{inner}" for inner in setting_names(kind))


def _nearest_key(model: type[BaseModel], path: Sequence[str]) -> str:
    """Suggests a key: the same one in another group, another library's, or one spelt alike."""
    elsewhere = [name for name in setting_names(model) if name.rpartition(".")[2] == path[-1]]
    if elsewhere:
        return f"Did you mean {' or '.join(map(repr, elsewhere))}?"
    return translate_name(path[-1]) or suggest(path[-1], _group_at(model, path[:-1]).model_fields)


def parse_yaml(text: bytes | str, origin: str) -> Any:
    """Parses YAML 1.2, in which 5e-4 is a number and a repeated key is an error."""
    try:
        _check_size(text)
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"Cannot read {origin}{line}: {error.problem}.") from None
    except (YAMLError, ValueError, TypeError, OverflowError) as error:
        raise ConfigError(f"Cannot read {origin}: {' '.join(str(error).split())[:200]}.") from None


def dump_yaml(values: dict[str, Any]) -> str:
    text = io.StringIO()
    YAML().dump(values, text)
    return text.getvalue()


def update_yaml(text: bytes, values: dict[str, Any]) -> str:
    """Returns the document with these values, and keeps its comments and order."""
    yaml = YAML()
    updated = io.StringIO()
    yaml.dump(_update(yaml.load(text), values), updated)
    return updated.getvalue()


def _update(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return old if repr(old) == repr(new) else new
    old = old.copy()  # an alias may share it
    for key in old.keys() - new.keys():
        del old[key]
    for key, value in new.items():
        old[key] = _update(old[key], value) if key in old else value
    return old


def _check_size(text: bytes | str) -> None:
    """Measures the document as it would be with every alias written out, without building it."""
    too_large = f"settings may come to {MAX_BYTES:,} bytes, with each alias written out"
    if len(text) > MAX_BYTES:
        raise ValueError(too_large)
    size = 0
    opened: list[tuple[str | None, int, int]] = []  # each one's anchor, start and deepest level
    named: dict[str | None, tuple[int, int]] = {}  # by anchor: its size and its levels
    for event in YAML(typ="safe", pure=True).parse(text):
        level = len(opened)
        if isinstance(event, events.CollectionStartEvent):
            level += 1
            opened.append((event.anchor, size, level))
            size += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start, level = opened.pop()
            named[anchor] = (size - start, level - len(opened))
        elif isinstance(event, events.ScalarEvent):
            named[event.anchor] = (1 + len(event.value), 0)
            size += 1 + len(event.value)
        elif isinstance(event, events.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in opened):
                raise ValueError(f"the alias *{event.anchor} stands inside what it names")
            more, levels = named.get(event.anchor, (0, 0))
            size += more
            level += levels
        if opened:
            anchor, start, deepest = opened[-1]
            opened[-1] = (anchor, start, max(deepest, level))
        if level > MOST_LEVELS:
            raise ValueError(f"settings may be nested {MOST_LEVELS} deep at most")
        if size > MAX_BYTES:
            raise ValueError(too_large)
