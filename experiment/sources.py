"""Gathers raw settings from a preset or file, then flags, then --set. Later ones win."""

import importlib.resources
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.credentials import reveal
from ..core.errors import ConfigError, suggest
from ..core.imports import is_import_path
from ..core.settings import MAX_BYTES, MOST_LEVELS, Raw, group_of, merge, parse_yaml

_SHORT_FORMS = {
    "env": "id",
    "algorithm": "type",
    "network": "type",
    "dataset": "path",
    "demonstrations": "path",
}
_HEADINGS = (
    *("env", "network", "algorithm", "actor", "learner", "checkpoint", "eval", "replay"),
    *("policies", "self_play", "hindsight"),
)
_CASE_INSENSITIVE = {"algorithm": ("type", "like"), "network": ("type", "memory", "precision")}


def presets() -> dict[str, bytes]:
    files = sorted(importlib.resources.files(f"{__package__}.presets").iterdir(), key=str)
    return {f.name.removesuffix(".yaml"): f.read_bytes() for f in files if f.name.endswith(".yaml")}


def read_source(source: str) -> Raw:
    known = presets()
    try:
        with io.BytesIO(known[source]) if source in known else Path(source).open("rb") as file:
            text = file.read(MAX_BYTES + 1)  # it may be a device that never ends
    except OSError as error:
        if isinstance(error, FileNotFoundError) and re.search(r"-v\d+$", source):
            raise ConfigError(f"{source!r} is no preset or file. Give it with --env.") from None
        if isinstance(error, FileNotFoundError) and not Path(source).suffix:
            raise ConfigError(f"Unknown preset {source!r}. {suggest(source, known)}") from None
        raise ConfigError(f"Cannot read {source}: {error.strerror}.") from None
    raw = parse_yaml(text, source)
    if not isinstance(raw, dict | None):
        raise ConfigError(f"{source} should hold settings, one `key: value` to a line.")
    return _normalize(reveal(raw or {}, Path(source).parent))


def _normalize(raw: Raw) -> Raw:
    """Expands short forms such as `env: ID`, drops empty groups, and lowercases built-in names."""
    result = {key: value for key, value in raw.items() if value is not None or key not in _HEADINGS}
    for group, key in _SHORT_FORMS.items():
        if isinstance(result.get(group), str):
            result[group] = {key: result[group]}
    if isinstance(wrappers := group_of(result, "env").get("wrappers"), str | list):
        each = [wrappers] if isinstance(wrappers, str) else wrappers
        expanded = [{"type": one} if isinstance(one, str) else one for one in each]
        result["env"] = result["env"] | {"wrappers": expanded}
    for group in ("self_play", "hindsight"):
        if isinstance(result.get(group), bool):
            result[group] = {"enabled": result[group]}
    for group, keys in _CASE_INSENSITIVE.items():
        for key in keys:
            name = group_of(result, group).get(key)
            if isinstance(name, str) and not is_import_path(name):
                result[group] = result[group] | {key: name.lower()}
    return result


def gather(source: str | None, flags: Mapping[str, Any], assignments: Sequence[str]) -> Raw:
    """Returns the merged settings. `flags` are by dotted key, and None where not given."""
    raw = read_source(source) if source else {}
    changes = [(key, value) for key, value in flags.items() if value is not None]
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"--set takes KEY=VALUE, as in actor.envs=8, not {assignment!r}.")
        if key.count(".") >= MOST_LEVELS:
            raise ConfigError(f"--set: settings may be nested {MOST_LEVELS} deep at most.")
        changes.append((key.strip(), parse_yaml(text, f"--set {key}")))
    return assign(raw, changes)


def assign(raw: Raw, changes: Iterable[tuple[str, Any]]) -> Raw:
    """Returns the settings with these values set, by dotted key."""
    for key, value in changes:
        for part in reversed(key.split(".")):
            value = {part: value}
        raw = merge(raw, _normalize(value))
    # Null restores a setting's default. For `steps` it means no limit instead.
    return {key: value for key, value in raw.items() if value is not None or key == "steps"}
