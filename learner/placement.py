"""Which rank this process is, from the variables that torchrun sets. Does not import torch."""

import os
from dataclasses import dataclass

_RENDEZVOUS = "HEADRACE_RENDEZVOUS"


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    rendezvous: str = "env://"

    def to_variables(self) -> dict[str, str]:
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            _RENDEZVOUS: self.rendezvous,
        }


def find_placement() -> Placement:
    found = (os.environ.get(name, value) for name, value in Placement().to_variables().items())
    rank, size, local_rank, local_size, rendezvous = found
    return Placement(int(rank), int(size), int(local_rank), int(local_size), rendezvous)
