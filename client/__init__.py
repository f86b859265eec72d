"""The Headrace SDK: write trajectories to replay servers, read batches, and share weights.

`Client` blocks and `AsyncClient` is for asyncio. They have the same methods. So do `PolicyClient`
and `AsyncPolicyClient`, through which a simulator asks for actions. What this module exports, and
`headrace.client.torch`, is the public API; the other modules are internal.
"""

from ..core.errors import DeadlineError, HeadraceError, RefusedError
from .async_client import AsyncClient
from .batches import AsyncBatches
from .blocking import Batches, Client, StepWriter, Writer
from .policy import AsyncPolicyClient, PolicyClient, RunFinishedError
from .results import Batch, ProducerStats, TableStats, Weights, WriterStats
from .shards import Tls
from .writer import AsyncStepWriter, AsyncWriter

__all__ = [
    "AsyncBatches",
    "AsyncClient",
    "AsyncPolicyClient",
    "AsyncStepWriter",
    "AsyncWriter",
    "Batch",
    "Batches",
    "Client",
    "DeadlineError",
    "HeadraceError",
    "PolicyClient",
    "ProducerStats",
    "RefusedError",
    "RunFinishedError",
    "StepWriter",
    "TableStats",
    "Tls",
    "Weights",
    "Writer",
    "WriterStats",
]
