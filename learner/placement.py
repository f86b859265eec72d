"""Reads which learner rank this process is from the environment variables that torchrun sets.

This module does not import torch.
"""

import os
from dataclasses import dataclass

_RENDEZVOUS = "HEADRACE_RENDEZVOUS"


@dataclass(frozen=True)
class Placement:
    """A process's rank among all ranks, and among those on its own machine.

    `rendezvous` is the `init_method` of torch.distributed, through which the ranks find each other.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    rendezvous: str = "env://"

    def to_variables(self) -> dict[str, str]:
        """Returns the environment variables that give a child process this placement."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            _RENDEZVOUS: self.rendezvous,
        }


def find_placement() -> Placement:
    """Returns this process's placement. Without the variables, it is the only rank."""
    found = (os.environ.get(name, value) for name, value in Placement().to_variables().items())
    rank, size, local_rank, local_size, rendezvous = found
    return Placement(int(rank), int(size), int(local_rank), int(local_size), rendezvous)
