"""Stages: environment arguments that change as a run goes on."""

from dataclasses import dataclass
from typing import Self

from pydantic import model_validator

from ..core.env_config import EnvConfig
from ..core.settings import Arguments, Count, Settings
from ..runs.progress import Counters


class Stage(Settings):
    """A stage of the curriculum. It begins when either condition holds."""

    args: Arguments
    """Laid over those of the stage before."""
    at_steps: Count | None = None
    at_return: float | None = None
    """The mean over the last 100 episodes of the stage before."""

    @model_validator(mode="after")
    def _can_begin(self) -> Self:
        if self.at_steps is None and self.at_return is None:
            raise ValueError("a stage needs at_steps or at_return")
        return self


@dataclass(frozen=True)
class Curriculum:
    later: tuple[Stage, ...] = ()
    """Stage 0 is the environment as configured, and these are stages 1 and up."""

    def env_at(self, stage: int, first: EnvConfig) -> EnvConfig:
        args = dict(first.args)
        for reached in self.later[:stage]:
            args |= reached.args
        return first.model_copy(update={"args": args})

    def is_last(self, stage: int) -> bool:
        return stage >= len(self.later)

    def is_due(self, counters: Counters) -> bool:
        """Whether the next stage should begin."""
        if self.is_last(counters.stage):
            return False
        stage = self.later[counters.stage]
        by_steps = stage.at_steps is not None and counters.steps >= stage.at_steps
        return by_steps or counters.has_reached(stage.at_return)
