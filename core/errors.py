"""The errors that Headrace raises on purpose. Each message is written for the user."""

import traceback
from typing import Self


class HeadraceError(Exception):
    """The base of every error that Headrace raises on purpose."""


class DeadlineError(HeadraceError, TimeoutError):
    """A call ran out of time. The message says what it waited for."""

    awaited = ""

    @classmethod
    def after(cls, seconds: float, awaited: str) -> Self:
        error = cls(f"Waited {seconds:g} s for {awaited}.")
        error.awaited = awaited
        return error


class RefusedError(HeadraceError):
    """A request cannot succeed as it is, so trying again will not help."""


class ConfigError(HeadraceError):
    """A setting is wrong, or names something that is not installed."""


class CorruptError(HeadraceError):
    """Stored or received bytes are not what they claim to be."""


def is_crash(error: Exception) -> bool:
    """A bug in our code or the user's, where other errors explain themselves."""
    return not isinstance(error, HeadraceError | OSError)


def describe(error: Exception) -> str:
    if is_crash(error):
        return "\n" + "".join(traceback.format_exception(error)).rstrip()
    return str(error)
