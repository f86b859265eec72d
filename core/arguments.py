"""Checks keyword arguments from a settings file against the user's own class."""

import inspect
from collections.abc import Mapping
from typing import Any

from .errors import ConfigError


def check_arguments(own: type, arguments: Mapping[str, Any], setting: str) -> None:
    """The class is to be called with one argument of ours, and then these."""
    try:
        inspect.signature(own).bind(None, **arguments)
    except TypeError as error:
        raise ConfigError(f"{setting} do not suit {own.__name__}: {error}.") from None
