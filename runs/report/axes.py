"""Chooses the range and the ticks of an axis."""

import math
from dataclasses import dataclass

from .labels import Label, short


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def place(self, value: float) -> float:
        """From 0 at the low end to 1 at the high end."""
        if self.is_log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def _tick(value: float) -> str:
    return short(value, 6)


def _round_step(span: float) -> float:
    """Cuts the span into five parts at most."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= span)


def value_axis(low: float, high: float, label: Label | None = None) -> Axis:
    if high - low <= max(1e-4 * abs(high), 1e-100):  # constant, as far as ticks could show
        low, high = min(0, 2 * low), max(0, 2 * high)
        high += low == high
    step = _round_step(high - low)
    first = math.floor(low / step + 1e-9)
    last = math.ceil(high / step - 1e-9)
    ticks = {n * step: (label or _tick)(n * step) for n in range(first, last + 1)}
    return Axis(first * step, last * step, ticks)


def log_axis(low: float, high: float) -> Axis:
    first = math.floor(math.log10(low))
    last = math.ceil(math.log10(high))
    powers = range(last, first - 1, -math.ceil((last - first) / 5))
    return Axis(10.0**first, 10.0**last, {10.0**n: _tick(10.0**n) for n in powers}, is_log=True)


def steps_axis(end: float) -> Axis:
    return _from_zero(max(end, 5), 1, "")


def time_axis(end: float) -> Axis:
    scale, unit = (3600, " h") if end > 10_800 else (60, " min") if end > 180 else (1, " s")
    return _from_zero(max(end, 1), scale, unit)


def _from_zero(end: float, scale: float, unit: str) -> Axis:
    step = _round_step(end / scale)
    values = (n * step for n in range(int(end / scale / step) + 1))
    return Axis(0, end, {value * scale: _tick(value) + unit for value in values})
