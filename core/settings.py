"""The base of every typed group of settings, and the kinds of value that they share."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
)


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, ser_json_inf_nan="constants"
    )


class Extended(Settings):
    """Settings that leave out their later fields at their defaults, as format 1 has them."""

    later_fields: ClassVar[tuple[str, ...]] = ()

    @model_serializer(mode="wrap")
    def _in_its_format(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields
        unused = [name for name in self.later_fields if getattr(self, name) == fields[name].default]
        return {name: value for name, value in dump(self).items() if name not in unused}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


_Number = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(gt=0, lt=2**63), _Number]
Whole = Annotated[int, Field(ge=0, lt=2**63), _Number]
Few = Annotated[int, Field(gt=0, le=4096), _Number]
"""Of processes, threads, frames and the like, where more could only be a mistake."""
Positive = Annotated[float, Field(gt=0), _Number]
NotNegative = Annotated[float, Field(ge=0), _Number]
Fraction = Annotated[float, Field(ge=0, le=1), _Number]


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
"""For the user's own code. They travel as JSON, and must arrive as they were written."""

Raw = dict[str, Any]
"""Settings as they were written, before they are validated."""


def group_of(raw: Raw, key: str) -> Raw:
    """The group under a key. Empty if it is missing or malformed, which validation reports."""
    return raw[key] if isinstance(raw.get(key), dict) else {}


def merge(under: Mapping[str, Any], over: Mapping[str, Any]) -> Raw:
    merged = dict(under)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both else value
    return merged
