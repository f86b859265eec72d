"""The errors that Headrace raises on purpose, and the wording that their messages share."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Self

_MOST_LISTED = 20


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


def place_of(error: BaseException) -> str:
    """Returns where an error was raised, which is the same in every process for the same fault."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}"


def describe(error: Exception) -> str:
    if is_crash(error):
        return "\n" + "".join(traceback.format_exception(error)).rstrip()
    return str(error)


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or all of them if none is near."""
    by_lower = {name.lower(): name for name in known}
    few = len(by_lower) <= _MOST_LISTED
    nearest = difflib.get_close_matches(wrong.lower(), by_lower, n=1, cutoff=0.6 if few else 0)
    if nearest:
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_lower.values())}."


def format_bytes(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size:.0f} B"
