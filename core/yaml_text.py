"""Reads YAML, with errors that name the file and the line."""

import io
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from .errors import ConfigError

MOST_BYTES = 250_000
MOST_LEVELS = 32


def parse_yaml(text: bytes | str, origin: str) -> Any:
    """YAML 1.2, in which 5e-4 is a number and a repeated key is an error."""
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
    """The document with these values, and with its own comments and order."""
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
    too_large = f"settings may come to {MOST_BYTES:,} bytes, with each alias written out"
    if len(text) > MOST_BYTES:
        raise ValueError(too_large)
    size = 0
    opened: list[tuple[str | None, int, int]] = []  # each one's anchor, start and deepest level
    named: dict[str | None, tuple[int, int]] = {}  # by anchor: its size and its levels
    for event in YAML(typ="safe", pure=True).parse(text):
        level = len(opened)
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, size, level := level + 1))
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
            opened[-1] = (*opened[-1][:2], max(opened[-1][2], level))
        if level > MOST_LEVELS:
            raise ValueError(f"settings may be nested {MOST_LEVELS} deep at most")
        if size > MOST_BYTES:
            raise ValueError(too_large)
