"""Numbers as reports show them."""

import math
from collections.abc import Callable

Label = Callable[[float], str]


def short(value: float, digits: int = 4) -> str:
    size = abs(value)
    if 0 < size < 1e-4 or size >= 1e12:
        return f"{value:.{digits}g}".replace("e-0", "e-")
    for suffix, scale in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if size >= scale:
            return f"{value / scale:.{digits}g}{suffix}"
    return f"{value + 0.0:.{digits}g}"  # adding zero turns -0 into 0


def whole(value: float) -> str:
    return f"{value:,.0f}"


def figure(value: float) -> str:
    return whole(value) if 1e3 <= abs(value) < 1e9 else short(value)


def percent(share: float) -> str:
    return f"{share:.0%}"


def duration(seconds: float) -> str:
    for unit, scale in (("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{short(seconds / scale, 3)} {unit}"
    return f"{short(seconds, 3)} s"


def or_dash(label: Label, value: float | None) -> str:
    return "\N{EN DASH}" if value is None or not math.isfinite(value) else label(value)
