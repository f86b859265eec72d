"""Defines the errors that Headrace raises on purpose, and helpers for their messages."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Self

_MAX_LISTED = 20


class HeadraceError(Exception):
    """Every error that Headrace raises on purpose derives from this class."""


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
    """Returns whether an error is a bug, ours or the user's. Other errors explain themselves."""
    return not isinstance(error, HeadraceError | OSError)


def place_of(error: BaseException) -> str:
    """Returns where an error was raised, which is the same in every process for the same fault."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}"


def describe(error: Exception) -> str:
    """Returns an error's message, or for a crash, its traceback."""
    if is_crash(error):
        return "\n" + "".join(traceback.format_exception(error)).rstrip()
    return str(error)


def suggest(wrong: str, known: Iterable[str]) -> str:
    """Returns a sentence that names the nearest of `known`, or all of them if none is near."""
    by_lower = {name.lower(): name for name in known}
    are_few = len(by_lower) <= _MAX_LISTED
    nearest = difflib.get_close_matches(wrong.lower(), by_lower, n=1, cutoff=0.6 if are_few else 0)
    if nearest:
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_lower.values())}."


def format_bytes(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size:.0f} B"
