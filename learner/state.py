"""What a rank's loop, its source and its callbacks share."""

from dataclasses import dataclass, field

from ..agents.fields import EndedEpisode
from ..agents.spec import RunSpec
from ..client import Client
from ..experiment.job import Job
from ..runs.progress import Counters, Pace
from .model import Models
from .ranks import Ranks


@dataclass
class RankState:
    """One rank's part of a run.

    All ranks hold the same counters, so each comes to the same decisions by itself.
    """

    job: Job
    client: Client
    ranks: Ranks
    models: Models
    counters: Counters
    pace: Pace
    first_update: int
    """Where this start of the learner took the run up."""
    first_version: int = 0
    """The version of its first weights, or 0 until replay has answered."""
    version: int = 0
    episodes: list[EndedEpisode] = field(default_factory=list)
    """Those that came with the last update, on all ranks."""
    policy: str = ""
    """The one that the last update was for."""
    has_lost_buffer: bool = False
    """On rank 0: the run is resumed, and replay no longer has its buffer."""
    wished_end: str = ""
    agreed_end: str = ""

    def ask_to_end(self, reason: str) -> None:
        """The run finishes after the next update, in which all ranks hear of it."""
        self.wished_end = self.wished_end or reason

    @property
    def prefetch(self) -> int:
        """How many batches are made ready during an update."""
        if (depth := self.job.learner.prefetch) is not None:
            return depth
        return 0 if self.job.algorithm.plan.is_on_policy and self.models.device.type == "cpu" else 1

    @property
    def spec(self) -> RunSpec:
        """The run spec as actors should have it now."""
        life = {
            "first_version": self.first_version,
            "first_update": self.first_update,
            "origin": self.counters.origin,
        }
        return self.job.spec_at(self.counters.stage).model_copy(update=life)
