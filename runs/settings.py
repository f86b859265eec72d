"""A run's settings, as text by dotted key."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.credentials import mask
from ..core.yaml_text import parse_yaml
from .folder import CONFIG


def read_settings(folder: Path) -> Any:
    """Returns the run's settings for showing to others, so with their secrets masked."""
    return mask(parse_yaml((folder / CONFIG).read_bytes(), str(folder / CONFIG)))


def flat_settings(folder: Path) -> dict[str, str]:
    return dict(flatten(read_settings(folder)))


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield f"{prefix}{key}", value
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False, default=str)
