"""The Headrace SDK: write trajectories to replay servers, read batches, and share weights.

`Client` blocks and `AsyncClient` is for asyncio. They have the same methods. What this module
exports, and `headrace.client.torch`, is the public API; the other modules are internal.
"""

from ..core.errors import DeadlineError, HeadraceError, RefusedError
from .async_client import AsyncClient
from .batches import AsyncBatches
from .blocking import Batches, Client, StepWriter, Writer
from .results import Batch, ProducerStats, TableStats, Weights, WriterStats
from .shards import Tls
from .writer import AsyncStepWriter, AsyncWriter

__all__ = [
    "AsyncBatches",
    "AsyncClient",
    "AsyncStepWriter",
    "AsyncWriter",
    "Batch",
    "Batches",
    "Client",
    "DeadlineError",
    "HeadraceError",
    "ProducerStats",
    "RefusedError",
    "StepWriter",
    "TableStats",
    "Tls",
    "Weights",
    "Writer",
    "WriterStats",
]
