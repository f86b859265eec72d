"""What a client and all that it makes have in common."""

import os
import weakref
from collections.abc import Sequence

from ..core.machine import process_name
from .deadline import Deadline
from .outbox import Outbox
from .packer import Packer
from .shards import Shards, Tls


class Connection:
    def __init__(
        self, addresses: str | Sequence[str], token: str | None, tls: Tls | None, timeout: float
    ) -> None:
        self.shards = Shards(addresses, token or os.environ.get("HEADRACE_TOKEN") or None, tls)
        self.timeout = Deadline(timeout, timeout).seconds
        self.outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()

    def packer(self, table: str, producer: str | None, buffer_bytes: int) -> Packer:
        self.outboxes.add(outbox := Outbox(self.shards, table, buffer_bytes))
        return Packer(outbox, table, producer or process_name())
