"""A value that changes with the steps trained. This module does not import torch."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_serializer, model_validator

from ..core.settings import Count, NotNegative, Settings


class Schedule(Settings):
    start: NotNegative
    end: NotNegative | None = None
    steps: Count | None = None
    """When it reaches `end`. Unset: at the run's step limit."""
    shape: Literal["linear", "cosine", "exponential"] = "linear"

    @model_validator(mode="after")
    def _can_be_followed(self) -> Self:
        if self.end is None and (self.steps or self.shape != "linear"):
            raise ValueError("a schedule needs an end")
        if self.shape == "exponential" and not (self.start and self.end):
            raise ValueError("an exponential schedule cannot start or end at 0")
        return self

    @model_serializer
    def _as_written(self) -> Any:
        return self.start if self.end is None else dict(self)

    @property
    def peak(self) -> float:
        return max(self.start, self.end or 0)

    def at(self, steps: int, limit: int) -> float:
        if self.end is None:
            return self.start
        done = min(1.0, steps / (self.steps or limit))
        if self.shape == "exponential":
            return self.start * math.pow(self.end / self.start, done)
        if self.shape == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return self.start * (1 - done) + self.end * done


def _constant(value: Any) -> Any:
    return value if isinstance(value, dict | Schedule) else {"start": value}


NumberOrSchedule = Annotated[Schedule, BeforeValidator(_constant)]
