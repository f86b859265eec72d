"""The replay server's settings, and the checks that refuse those that could never work."""

import contextlib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ByteSize, Field, model_validator

from ..core.errors import ConfigError, format_bytes
from ..core.machine import usable_memory
from ..core.settings import Count, NonNegativeInt, NotNegative, Positive, Settings, Size
from ..core.system import raise_file_limit

OnFull = Literal["block", "drop-oldest", "drop-newest", "drop-lowest-priority", "fair-share"]

# The memory bound of docs/replay.md, for a server with no connections and no weights.
_BYTES_BESIDE_BUDGET = 110_000_000
_BUDGET_FACTOR = 1.1


class TableConfig(Settings):
    """These settings describe one table of trajectories."""

    max_bytes: Size = ByteSize(256_000_000)
    """The table holds at most this many bytes.

    That covers payloads, their overhead, writers' credit and unacknowledged batches.
    """
    max_items: Count | None = None
    """The table holds at most this many trajectories."""
    max_steps: Count | None = None
    """The table holds at most this many steps.

    If it is unset, a reader may set it. An on-policy learner asks for the batches that it fetches.
    """
    on_full: OnFull | None = None
    """A full table makes writers wait (`block`), or drops trajectories by one of these rules.

    The default is `block` if sampling removes trajectories, and `drop-oldest` otherwise.
    """
    sampler: Literal["fifo", "lifo", "uniform", "prioritized"] = "fifo"
    """The sampler picks the oldest trajectories, the newest, any at random, or by priority."""
    priority_exponent: Annotated[NotNegative, Field(le=8)] = 1.0
    """The `prioritized` sampler draws in proportion to the priority to this power, from 0 to 8."""
    max_times_sampled: Count | None = None
    """A trajectory leaves the table once it has been sampled this many times.

    The default is 1 for `fifo` and `lifo`, and no limit for the other samplers.
    """
    max_policy_lag: NonNegativeInt | None = None
    """A trajectory is dropped once it is more versions than this behind the newest weights."""
    max_age_seconds: Positive | None = None
    """A trajectory is dropped once it is older than this."""
    min_size: Count = 1
    """Readers wait while the table has fewer trajectories than this."""
    samples_per_insert: Positive | None = None
    """Each trajectory is sampled this many times on average, which is the replay ratio.

    Readers or writers wait when they get ahead of it.
    """
    ratio_tolerance: Positive = 1024.0
    """Readers or writers may be this many samples ahead of `samples_per_insert`."""
    max_decoded_bytes: Size = ByteSize(512_000_000)
    """One trajectory may have at most this size once a reader has decoded it."""
    max_shared_bytes: Size | None = ByteSize(256_000_000)
    """A queue uses shared memory if it would fit in this uncompressed. Null turns that off."""

    @property
    def sample_limit(self) -> int | None:
        return self.max_times_sampled or (1 if self.sampler in ("fifo", "lifo") else None)

    @property
    def full_policy(self) -> OnFull:
        return self.on_full or ("block" if self.sample_limit else "drop-oldest")

    @property
    def evicts(self) -> bool:
        return self.full_policy not in ("block", "drop-newest")

    @model_validator(mode="after")
    def _refuse_deadlocks(self) -> Self:
        limit = self.sample_limit
        ratio = self.samples_per_insert
        for bound in ("max_items", "max_steps"):
            if self.min_size > (getattr(self, bound) or self.min_size):
                raise ValueError(f"min_size is above {bound}, so readers would wait for ever")
        expires = self.max_age_seconds is not None or self.max_policy_lag is not None
        if self.full_policy == "block" and not expires:
            if limit is None:
                raise ValueError(
                    "nothing ever leaves this table, so on_full: block would stop its writers for "
                    "ever; set max_times_sampled or an expiry, or choose a drop policy"
                )
            if ratio and ratio < limit:
                raise ValueError(
                    "with samples_per_insert below max_times_sampled, on_full: block fills the "
                    "table and stops both sides; make them equal or choose a drop policy"
                )
        if ratio and limit and ratio > limit:
            raise ValueError("samples_per_insert can never be reached: raise max_times_sampled")
        if ratio and 2 * self.ratio_tolerance < ratio + 1:
            raise ValueError("ratio_tolerance must be at least (samples_per_insert + 1) / 2")
        return self


class ReplayConfig(TableConfig):
    """These are the server's settings. Those of a table describe the one named `default`."""

    tables: dict[Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")], TableConfig] = {}
    """The server has these tables, by name. Each has its own settings and its own budget."""
    snapshot_dir: Path | None = None
    """The server saves its tables in this folder, and restores them from it when it starts."""
    snapshot_seconds: Positive = 300.0
    """The server saves a snapshot once in this many seconds."""
    max_weights_bytes: Size = ByteSize(512_000_000)
    """The server accepts weights of at most this size."""
    max_streams: Count = 4096
    """At most this many calls may be open: writers, readers, waits for weights, and statistics."""
    max_producers: Count = 1024
    """A table counts this many producer names apart. Those that have left are merged for room."""
    reconnect_seconds: NotNegative = 3.0
    """A reader that was cut off keeps its unacknowledged batches for this long."""
    credit_seconds: Positive = 30.0
    """A writer may hold credit for this long without sending."""

    @model_validator(mode="after")
    def _one_place_for_tables(self) -> Self:
        if self.tables:
            for key, field in TableConfig.model_fields.items():
                if getattr(self, key) != field.default:
                    raise ValueError(
                        f"{key} cannot stand beside tables; set replay.tables.NAME.{key} instead"
                    )
        return self

    @property
    def all_tables(self) -> dict[str, TableConfig]:
        return self.tables or {"default": self}


def check_budget_fits(config: ReplayConfig) -> None:
    budget = sum(table.max_bytes for table in config.all_tables.values())
    limit = usable_memory()
    if (needed := _BYTES_BESIDE_BUDGET + _BUDGET_FACTOR * budget) > limit:
        most = max(0, limit - _BYTES_BESIDE_BUDGET) / _BUDGET_FACTOR
        raise ConfigError(
            f"A replay budget of {format_bytes(budget)} needs {format_bytes(needed)} of memory, "
            f"and this container or machine has {format_bytes(limit)}. Raise that limit, or set "
            f"replay.max_bytes below {format_bytes(most)}."
        )


def allow_many_connections() -> None:
    """Raises the limit on open files, since the usual 1,024 is far below `max_streams`."""
    with contextlib.suppress(ValueError, OSError):
        raise_file_limit()
