"""A table's signature: the name, type and row shape of each array in its trajectories."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ..proto import replay_pb2 as pb
from .errors import RefusedError

MAX_FIELDS = 256
MAX_NAME_LENGTH = 128
_MAX_AXES = 16
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64"),
    *("complex64", "complex128"),
)
_TIME_OR_TEXT = re.compile(r"(datetime|timedelta)64\[([YMWDhm]|[munpfa]?s)\]|[SU][1-9]\d{0,5}")


class Field(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(['time', *map(str, self.shape)])}]"


Signature = tuple[Field, ...]
"""The fields are sorted by name, so the order in which a writer lists them never matters."""


def make_signature(fields: Iterable[Field]) -> Signature:
    signature = tuple(sorted(fields))
    if not 0 < len(signature) <= MAX_FIELDS:
        raise RefusedError(f"A trajectory needs 1 to {MAX_FIELDS} fields, not {len(signature)}.")
    if len({field.name for field in signature}) < len(signature):
        raise RefusedError("Two fields of a trajectory have the same name.")
    for field in signature:
        check_name("A field's name", field.name)
        if field.dtype not in DTYPES and not _TIME_OR_TEXT.fullmatch(field.dtype):
            raise RefusedError(
                f"Field {field.name!r} has type {field.dtype[:40]}. "
                f"Convert it to one of: {', '.join(DTYPES)}, a time, or text of a fixed width."
            )
        if len(field.shape) >= _MAX_AXES:
            raise RefusedError(f"Field {field.name!r} may have {_MAX_AXES} axes at most.")
    return signature


def check_name(what: str, name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise RefusedError(f"{what} must be 1 to {MAX_NAME_LENGTH} printable characters.")


def check_match(table: Signature, given: Signature) -> None:
    """Refuses `given`, naming the first field in which it differs from the table's signature."""
    if given == table:
        return
    expected = {field.name: field for field in table}
    found = {field.name: field for field in given}
    name = min(n for n in expected.keys() | found.keys() if expected.get(n) != found.get(n))
    raise RefusedError(
        f"Field {name!r} is {found.get(name, 'absent')} here but {expected.get(name, 'absent')} "
        "in the table. A table has one signature, set by its first trajectory: use another table, "
        "or start a new server."
    )


def to_wire(signature: Signature) -> list[pb.Field]:
    return [pb.Field(name=f.name, dtype=f.dtype, shape=f.shape) for f in signature]


def from_wire(fields: Iterable[pb.Field]) -> Signature:
    return make_signature(Field(f.name, f.dtype, tuple(f.shape)) for f in fields)
