"""The "did you mean" part of an error message."""

import difflib
from collections.abc import Iterable

_MOST_LISTED = 20


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or all of them if none is near."""
    by_lower = {name.lower(): name for name in known}
    few = len(by_lower) <= _MOST_LISTED
    nearest = difflib.get_close_matches(wrong.lower(), by_lower, n=1, cutoff=0.6 if few else 0)
    if nearest:
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_lower.values())}."
