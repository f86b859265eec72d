"""Defines the state that a rank's loop, its sources and its callbacks share."""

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
    """The state holds one rank's part of a run.

    All ranks hold the same counters, so each reaches the same decisions by itself.
    """

    job: Job
    client: Client
    ranks: Ranks
    models: Models
    counters: Counters
    pace: Pace
    first_update: int
    """The run had made this many updates when this process started or resumed it."""
    first_version: int = 0
    """This process's first weights have this version. It is 0 until replay has answered."""
    version: int = 0
    episodes: list[EndedEpisode] = field(default_factory=list)
    """These episodes arrived with the last update's batches, on all ranks."""
    evaluation_episodes: list[EndedEpisode] = field(default_factory=list)
    """Outside simulators played these only to score the policy. They came with the last batch."""
    policy: str = ""
    """The last update trained the policy of this name."""
    has_lost_buffer: bool = False
    """Rank 0 sets this if the run was resumed and replay no longer has its buffer."""
    requested_end: str = ""
    """This rank has asked to finish the run for this reason."""
    agreed_end: str = ""
    """All ranks have heard this reason to finish the run."""

    def ask_to_end(self, reason: str) -> None:
        """Makes the run finish after the next update, in which all ranks hear the reason."""
        self.requested_end = self.requested_end or reason

    @property
    def prefetch(self) -> int:
        """Returns how many batches are prepared during an update."""
        if (depth := self.job.learner.prefetch) is not None:
            return depth
        return 0 if self.job.algorithm.plan.is_on_policy and self.models.device.type == "cpu" else 1

    @property
    def spec(self) -> RunSpec:
        """Returns the run spec as actors should have it now."""
        start_fields = {
            "first_version": self.first_version,
            "first_update": self.first_update,
            "origin": self.counters.origin,
        }
        return self.job.spec_at(self.counters.stage).model_copy(update=start_fields)
