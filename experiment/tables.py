"""The tables that each kind of data needs. The server works them out with no environment."""

from collections.abc import Iterable

from pydantic import ByteSize

from ..agents.plans import BUFFER, DATASET, ORDERS, REPORTS, TABLE, DataPlan
from ..core.settings import Raw, group_of
from ..core.validation import validate
from ..replay.config import ReplayConfig, TableConfig

_SIDE_TABLES: dict[DataPlan, Raw] = {
    BUFFER: {REPORTS: {"max_bytes": "16MB", "on_full": "drop-oldest"}},
    DATASET: {ORDERS: {"max_bytes": "1MB", "max_items": 1024}},
}


def table_defaults(defaults: Raw, raw: Raw) -> Raw:
    """Puts an agent's defaults where the user's settings have the main table."""
    if tables := group_of(group_of(raw, "replay"), "tables"):
        return {"replay": {"tables": {TABLE: defaults}}} if TABLE in tables else {}
    return {"replay": defaults}


def with_side_tables(config: ReplayConfig, plan: DataPlan) -> ReplayConfig:
    side = {name: validate(TableConfig, raw) for name, raw in _SIDE_TABLES.get(plan, {}).items()}
    if not side:
        return config
    return config.model_copy(update={"tables": config.all_tables | side | config.tables})


def with_shared_table(config: ReplayConfig, names: Iterable[str]) -> ReplayConfig:
    """Tables that are like the main one, take its place, and share its bytes."""
    if not (table := config.all_tables.get(TABLE)):
        return config
    names = list(names)
    share = table.model_copy(update={"max_bytes": ByteSize(table.max_bytes // len(names))})
    others = {name: other for name, other in config.tables.items() if name != TABLE}
    return config.model_copy(update={"tables": others | dict.fromkeys(names, share)})


def check_table(config: ReplayConfig, plan: DataPlan, steps: int, items: int, ranks: int) -> None:
    """For batches of so many steps and items. Raises ValueError, as a validator does."""
    if (table := config.all_tables.get(TABLE)) is None:
        raise ValueError(f"training needs a table named {TABLE!r} in replay.tables")
    for bound, needed in (("max_steps", steps), ("max_items", items)):
        if (getattr(table, bound) or needed) < needed:
            raise ValueError(f"a batch can never fit: raise replay.{bound} to {needed} or more")
    if plan == BUFFER:
        _check_buffer(table, steps // items, items // ranks)
    elif table.sample_limit != 1:
        raise ValueError("each trajectory is used once: set replay.max_times_sampled to 1")
    elif plan == DATASET:
        check_lossless(config, "with a dataset")
    elif table.min_size > items // ranks:
        raise ValueError(
            f"replay.min_size must be at most a rank's share of a batch, {items // ranks}"
        )


def _check_buffer(table: TableConfig, unroll: int, share: int) -> None:
    if table.max_steps and table.max_steps < (needed := table.min_size * unroll):
        raise ValueError(
            f"replay.min_size can never be reached: raise replay.max_steps to {needed}"
        )
    if (ratio := table.samples_per_insert) and 2 * table.ratio_tolerance < share + ratio:
        raise ValueError(
            f"for such batches, raise replay.ratio_tolerance to {(share + ratio) / 2:g}"
        )


def check_lossless(config: ReplayConfig, when: str) -> None:
    if (table := config.all_tables.get(TABLE)) is None:
        return
    if table.full_policy != "block":
        raise ValueError(f"{when}, the table must lose nothing: set replay.on_full to block")
    for key in ("max_policy_lag", "max_age_seconds", "samples_per_insert", "min_size"):
        if getattr(table, key) != TableConfig.model_fields[key].default:
            raise ValueError(f"replay.{key} does not apply {when}")
