"""The kinds of data that an agent can learn from. This module does not import torch."""

from dataclasses import dataclass

TABLE = "default"
REPORTS = "reports"
"""Where trajectories are sampled many times or never, actors count steps and episodes here."""
ORDERS = "orders"
"""The episodes of a dataset that the learner wants, for whichever feeder is free."""


@dataclass(frozen=True)
class DataPlan:
    name: str
    is_on_policy: bool = False
    """Its data must be fresh, so old trajectories and a confident policy are faults."""
    is_replayed: bool = False
    """Trajectories stay in the table, are drawn many times, and outlast a resume."""


QUEUE = DataPlan("queue", is_on_policy=True)
BUFFER = DataPlan("buffer", is_replayed=True)
DATASET = DataPlan("dataset")


def table_of_rank(rank: int) -> str:
    """In lockstep each rank has a table, so that chance does not decide which trains on what."""
    return f"rank-{rank}" if rank else TABLE


def table_of_policy(name: str) -> str:
    """In a game with several, each has its own."""
    return f"policy-{name}"
