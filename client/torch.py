"""A torch dataset of batches from a replay table. Only this module of the SDK needs torch."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset

from .async_client import DEFAULT_TIMEOUT
from .blocking import Client
from .shards import Tls

__all__ = ["ReplayDataset"]


class ReplayDataset(IterableDataset[dict[str, Any]]):
    """Yields whole batches without end, so give a `DataLoader` `batch_size=None`.

    Each is a dict with the attributes of `Batch` as keys, and tensors in place of arrays. Every
    iterator has a connection of its own, which closes with it.
    """

    def __init__(
        self,
        addresses: str | Sequence[str],
        table: str,
        batch_size: int,
        *,
        prefetch: int = 2,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._connect = functools.partial(Client, addresses, token=token, tls=tls, timeout=timeout)
        self._table = table
        self._batch_size = batch_size
        self._prefetch = prefetch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        client = self._connect()
        with client, client.batches(self._table, self._batch_size, prefetch=self._prefetch) as it:
            for batch in it:
                try:
                    yield _to_tensors(vars(batch))
                except GeneratorExit:  # leaving the loop consumes its last batch
                    return


def _to_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_tensors(inner) for key, inner in value.items()}
    return torch.from_numpy(value)
